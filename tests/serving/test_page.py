"""The page at `/` and the API browser at `/docs`, in real Chromium. Each state leaves a screenshot in `tmp_path`."""

import base64
import io
import json
import os
import re
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from la_neuron import Result
from la_neuron.core.images.reading import upright_rgb
from la_neuron.core.queries.tasks import TASKS
from la_neuron.serving.openapi_examples import CHAT_REQUESTS, REQUESTS
from tests.support.recorded import SAMPLE, SHAPES
from tests.support.running import encoded, saved, scripted_server

expect = pytest.importorskip("playwright.sync_api").expect

KEY = "sesame"
PATIENCE = 60_000  # milliseconds
DESKTOP, PHONE = {"width": 1100, "height": 700}, {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=document.title=1><b>x</b>"
AWKWARD = 'it\'s "$(touch ran)" `touch ran` \\n %s & é!'
GIVE = """([type, encoded]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(encoded), letter => letter.charCodeAt(0))], `${type}.png`));
    const Event = type === "drop" ? DragEvent : ClipboardEvent;
    document.body.dispatchEvent(new Event(type, {dataTransfer: data, clipboardData: data, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("keyed"), api_key=KEY) as running:
        yield running.ready()


@pytest.fixture
def page(browser):
    with browser.new_page(viewport=DESKTOP) as opened:
        faults = []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        opened.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        yield opened
        assert faults == []


@pytest.fixture
def shoot(page, tmp_path):
    return lambda name: page.screenshot(path=tmp_path / f"{name}.png")


def behind_prefix(page, server):
    """The server's URL behind a proxy that strips a prefix, and a list of the requests that go anywhere else."""
    url, strays = f"{server.url}/prefix/", []

    def forward(route):
        if route.request.url.startswith(url):
            route.continue_(url=route.request.url.replace("/prefix/", "/", 1))
        else:
            strays.append(route.request.url)
            route.abort()

    page.route("**/*", forward)
    return url, strays


def upload(page, content, name="picture.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def fill(page, *queries):
    for index, (task, text) in enumerate(queries):
        if index == page.locator(".query").count():
            page.click("#add")
        page.locator(".query select").nth(index).select_option(task)
        page.locator(".query input").nth(index).fill(text)


def says(page, words):
    expect(page.locator("#status")).to_contain_text(words)


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_text_contents()


def drawn_boxes(page, width):
    """In the pixels of a picture this wide."""
    origin = page.locator("#picture").bounding_box()
    boxes = [mark.bounding_box() for mark in page.locator(".mark:visible").all()]
    corners = [[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in boxes]
    return (np.array(corners) - [origin["x"], origin["y"]] * 2) * width / origin["width"]


def download(page, button):
    with page.expect_download() as started:
        page.click(button)
    return started.value.suggested_filename, started.value.path().read_bytes()


def run_curl(page, folder, **variables):
    page.click("#copy")
    expect(page.locator("#copied")).to_contain_text("Copied")
    environment = {"PATH": os.environ["PATH"], **variables}
    command = ["sh", "-c", page.input_value("#curl")]
    return json.loads(subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout)


def repeatable(reply):
    """Without what a cache changes: the cost, and the scores' last digits."""
    if "results" in reply:
        return reply | {"results": list(map(repeatable, reply["results"]))}
    return reply | {key: len(reply[key]) for key in reply if re.search("stats|confidence|certainty", key)}


def test_the_sample_gets_boxes_and_rows_that_are_linked(page, server, eager, shoot):
    url, strays = behind_prefix(page, server)
    page.goto(url)
    expect(page.locator("#demo")).to_contain_text("only circle, square, triangle and diamond")
    expect(page.locator(".query input")).to_have_attribute("placeholder", "e.g. circle, square")
    assert page.locator("option:enabled").all_text_contents() == ["Labels", "Phrase", "One thing", "Point", "To click"]
    shoot("empty")
    page.click("#sample")
    says(page, "4 found by")
    shoot("page")  # docs/images/page.png is a copy
    expected = eager.detect(SAMPLE, ["circle", "square", "diamond"])
    assert drawn_boxes(page, 448) == pytest.approx(expected.xyxy, abs=1)
    assert texts(page, ".caption") == [f"{number} {label}" for number, label in enumerate(expected.labels, 1)]
    assert texts(page, ".place") == ["x1 {}, y1 {}, x2 {}, y2 {}".format(*map(round, box)) for box in expected.xyxy]
    assert list(map(float, texts(page, ".confidence"))) == pytest.approx(expected.confidence, abs=1e-4)

    page.locator(".mark").nth(1).hover()
    assert texts(page, ".active .number") == ["2"]
    page.mouse.move(0, 0)
    for key in ("Tab", "Tab", "ArrowDown", "ArrowDown"):  # from the sample's button, past the slider
        page.keyboard.press(key)
    assert texts(page, ".active .caption") == ["3 square"]
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.locator("#save-json")).to_be_focused()
    assert texts(page, ".active .caption") == ["3 square"] and texts(page, "[aria-pressed=true] .number") == ["3"]
    shoot("linked")
    assert strays == []


def test_the_slider_filters_the_boxes_and_all_that_is_taken_away(page, server, eager, shoot, tmp_path):
    page.goto(server.url)
    page.click("#sample")
    says(page, "4 found")
    page.fill("#slider", "3.3")
    expected = eager.detect(SAMPLE, ["circle", "square", "diamond"], min_confidence=0.9995)
    assert texts(page, "#lowest:visible, #shown") == ["0.9995", "2 of 4 shown"] and texts(page, ".number") == ["1", "3"]
    assert drawn_boxes(page, 448) == pytest.approx(expected.xyxy, abs=1)

    name, content = download(page, "#save-json")
    assert name == "sample.json" and np.array_equal(Result.from_json(content.decode()).xyxy, expected.xyxy)
    assert repeatable(run_curl(page, tmp_path)) == repeatable(json.loads(content))
    shoot("filtered")

    name, content = download(page, "#save-drawing")
    (tmp_path / name).write_bytes(content)
    changed = (np.array(Image.open(io.BytesIO(content)).convert("RGB")) != Image.open(SAMPLE).convert("RGB")).any(-1)
    boxes = eager.detect(SAMPLE, ["circle", "square", "diamond"]).xyxy.astype(int)
    assert name == "sample-boxes.png" and [changed[y1 + 40, x2] for _, y1, x2, _ in boxes] == [True, False, True, False]


def test_several_queries_and_awkward_text_through_curl(page, server, shoot, tmp_path):
    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    (tmp_path / f"-{AWKWARD}.png").write_bytes(SAMPLE.read_bytes())
    fill(page, ("detect", f"{AWKWARD} = square"), ("point", "circle"), ("ground_multi", "triangle"))
    upload(page, SAMPLE.read_bytes(), f"-{AWKWARD}.png")
    says(page, "3 found")
    assert [each.locator(".label").all_text_contents() for each in page.locator("#found section").all()] == [
        [AWKWARD],
        ["circle", "circle"],
        [],
    ]
    assert texts(page, "#found p") == ["Nothing was found."] and re.fullmatch(r"x \d+, y \d+", texts(page, ".place")[1])
    assert repeatable(run_curl(page, tmp_path)) == repeatable(json.loads(download(page, "#save-json")[1]))
    shoot("queries-dark")

    for _ in range(2):
        page.locator(".query button").last.click()
    page.click("#find")
    says(page, "1 found")
    assert run_curl(page, tmp_path)["labels"] == [AWKWARD] and not (tmp_path / "ran").exists()


def test_a_label_that_looks_like_html_stays_text(page, server, shoot):
    page.goto(server.url)
    fill(page, ("detect", f"{MARKUP} = circle, {MARKUP}!"))  # the second comes back in a notice
    page.evaluate(GIVE, ["paste", encoded(SAMPLE)])
    says(page, "See the notes")
    assert f"1 {MARKUP}" in texts(page, ".caption") and MARKUP in "".join(texts(page, "#found .warning"))
    shoot("notices")
    fill(page, ("point", "circle"), ("detect", f"{MARKUP} = a, b = a"))
    page.click("#find")
    says(page, re.compile(f"^Query 2: .*{MARKUP}"))
    assert (page.locator("img, b").count(), page.title()) == (0, "la-neuron")


def oriented(in_exif, in_xmp, compressed=False):
    """What Pillow needs to save a picture with those orientations."""
    (exif := Image.Exif()).update({271: "a camera"} | ({274: in_exif} if in_exif else {}))
    xmp = f'<x tiff:Orientation="{in_xmp}"/>'
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp, zip=compressed)
    return {"exif": exif, "xmp": xmp.encode(), "pnginfo": info}


def shown_pixels(page):
    shown = base64.b64decode(page.eval_on_selector("#picture", "canvas => canvas.toDataURL()").partition(",")[2])
    return np.array(Image.open(io.BytesIO(shown)).convert("RGB"), int)


def test_pictures_are_shown_upright(page, server, eager, shoot):
    page.goto(server.url)
    stored = Image.open(SAMPLE).convert("RGB").crop((60, 0, 400, 448))
    cases = [(kind, *turns) for kind in ("JPEG", "PNG", "WEBP") for turns in ((6, 3), (1, 3), (None, 8))]
    for kind, in_exif, in_xmp in [*cases, ("AVIF", 6, 3), *(("WEBP", each, 1) for each in (2, 3, 4, 5, 7, 8, 6))]:
        content = saved(stored, kind, **oriented(in_exif, in_xmp), lossless=True, speed=10, subsampling="4:4:4")
        upload(page, content, name := f"{in_exif}-{in_xmp}.{kind}")
        expect(page.locator("#name")).to_contain_text(name)
        upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(content))), int)
        assert np.abs(shown_pixels(page) - upright).mean() < 1, name
    fill(page, ("detect", ", ".join(SHAPES)))
    page.click("#find")
    says(page, "found by")
    assert drawn_boxes(page, 448) == pytest.approx(eager.detect(content, SHAPES).xyxy, abs=1)
    assert texts(page, "#found .warning") == []
    shoot("turned")


def test_the_server_sees_what_is_shown_however_the_orientation_is_stored(page, server, tmp_path):
    stored = Image.open(SAMPLE).convert("RGB")  # square, so no turn changes its size
    exif = oriented(3, 1)["exif"].tobytes()
    (as_hex := PngImagePlugin.PngInfo()).add_text(
        "Raw profile type exif", f"\nexif\n{len(exif)}\n{exif.hex()}", zip=True
    )
    as_long = b"Exif\0\0MM\0*" + bytes.fromhex("00000008 0001 0112 0004 00000001 00000006 00000000")
    cases = {
        "camera.jpg": saved(stored, "JPEG", **oriented(6, 3)),
        "long.jpg": saved(stored, "JPEG", exif=as_long),
        "comment.jpg": saved(stored, "JPEG", comment='tiff:Orientation="3"'),
        "trailer.jpg": saved(stored, "JPEG") + exif,
        "hex.png": saved(stored, "PNG", pnginfo=as_hex),
        "compressed.png": saved(stored, "PNG", **oriented(None, 6, compressed=True)),
    }
    page.add_init_script("const real = fetch; fetch = (url, how) => (how && (window.sent = how.body), real(url, how))")
    read_sent = "async () => Array.from(new Uint8Array(await sent.arrayBuffer()), byte => byte.toString(16)).join()"
    page.goto(server.url)
    fill(page, ("detect", "circle"))
    for name, content in cases.items():
        upload(page, content, name)
        expect(page.locator("#name")).to_contain_text(name)
        says(page, "found by")
        sent = bytes(int(byte, 16) for byte in page.evaluate(read_sent).split(","))
        assert np.abs(shown_pixels(page) - upright_rgb(Image.open(io.BytesIO(sent)))[0]).mean() < 1, name
    page.click("#copy")
    expect(page.locator("#copied")).to_contain_text("Save the picture as compressed-shown.png")
    name, content = download(page, "#save-picture")
    (tmp_path / name).write_bytes(content)
    name, content = download(page, "#save-json")
    assert name == "compressed-shown.json" and repeatable(run_curl(page, tmp_path)) == repeatable(json.loads(content))


def test_each_task_of_words_is_offered_and_saved_lists_stay_in_step(page, server, eager):
    page.goto(server.url)
    offered = page.eval_on_selector_all("option", "options => options.map(option => option.value)")
    assert set(offered) == set(TASKS) - {"visual_prompt"}
    fill(page, ("find_element", "square"))
    page.click("#sample")
    says(page, "1 found")
    element = eager.find_element(SAMPLE, "square")
    assert drawn_boxes(page, 448) == pytest.approx(element.result.xyxy, abs=1)
    expect(page.locator("#found")).to_contain_text("Click at x {}, y {}.".format(*element.point))
    fill(page, ("find_element", "circle"))
    page.click("#sample")
    says(page, "2 found")
    expect(page.locator("#found .warning")).to_have_text("Several things match, so there is no safe click.")
    page.locator("#slider").fill(page.locator("#slider").get_attribute("max"))
    assert len(texts(page, ".row")) == len(json.loads(download(page, "#save-json")[1])["xyxy"]) == 2

    points = {key: value for key, value in eager.point(SAMPLE, "circle").to_dict().items() if key.startswith("point")}
    result = eager.detect(SAMPLE, ["circle"]).to_dict() | points
    for prefix in ("", "point_"):
        result |= {f"{prefix}confidence": [0.5, 0.99], f"{prefix}class_is_guessed": [False, True]}
    body = f"{json.dumps({'query': 0, 'result': result})}\n{json.dumps({'done': True, 'model': {'name': 'a'}})}\n"
    page.route("**/invocations*", lambda route: route.fulfill(content_type="application/x-ndjson", body=body))
    page.click("#find")
    says(page, "4 found")
    page.fill("#slider", "1")
    kept = Result.from_json(download(page, "#save-json")[1].decode())
    assert [(each.is_point, each.guessed) for each in kept] == [(False, True), (True, True)]


def test_choosing_dropping_and_choosing_the_same_file_again(page, server, tmp_path):
    page.goto(server.url)
    fill(page, ("detect", "circle"))
    page.click("#find")
    says(page, "Choose a picture first")
    for _ in range(2):
        with page.expect_file_chooser() as chooser:
            page.press("#choose", "Enter")
        chooser.value.set_files(SAMPLE)
        expect(page.locator("#name")).to_have_text("sample.png, 448 × 448")
        assert page.input_value("#file") == ""  # a browser reports only a change
        page.evaluate(GIVE, ["drop", encoded(SAMPLE)])
        expect(page.locator("#name")).to_contain_text("drop.png")
    (file := tmp_path / "moved.png").write_bytes(SAMPLE.read_bytes())
    page.set_input_files("#file", file)
    expect(page.locator("#name")).to_contain_text("moved.png")
    file.unlink()
    page.click("#find")
    says(page, "2 found")
    upload(page, b"not a picture", "notes.txt")
    says(page, "cannot show notes.txt")
    assert len(texts(page, ".row")) == 2


@pytest.mark.parametrize("way", ["paste", "drop"])
def test_curl_for_a_picture_with_no_file_says_to_save_it(page, server, tmp_path, way):
    page.goto(server.url)
    fill(page, ("detect", "circle"))
    page.evaluate(GIVE, [way, encoded(SAMPLE)])
    says(page, "2 found")
    page.click("#copy")
    expect(page.locator("#copied")).to_contain_text(f"Save the picture as {way}.png")
    name, content = download(page, "#save-picture")
    (tmp_path / name).write_bytes(content)
    assert run_curl(page, tmp_path)["labels"] == ["circle"] * 2
    upload(page, content, "chosen.png")
    page.click("#copy")
    expect(page.locator("#copied")).to_contain_text("the folder that holds chosen.png")
    assert page.is_hidden("#save-picture")


def test_coming_back_from_the_api_browser_keeps_all_but_the_key(page, keyed):
    page.goto(keyed.url)
    page.fill("#key", KEY)
    fill(page, ("detect", "few"), ("ground_multi", "few"))
    page.evaluate(GIVE, ["paste", encoded(SAMPLE)])
    says(page, "8 found")
    page.fill("#slider", "1")

    def seen():
        fields = [each.input_value() for each in page.locator(".query select, .query input").all()]
        picture = page.eval_on_selector("#picture", "canvas => canvas.toDataURL()")
        return page.inner_text("main"), fields, picture, drawn_boxes(page, 448).tolist(), download(page, "#save-json")

    before = seen()
    for come_back in (page.go_back, lambda: (page.click("[data-path='/ping']"), page.click("nav a"))):
        page.click("#docs")
        page.wait_for_selector(".opblock")
        come_back()
        says(page, "8 found")
        page.wait_for_selector("#key")
        assert seen() == before and KEY not in page.evaluate("JSON.stringify(history.state)")


def test_unmatched_boxes_are_marked_and_not_counted(page, keyed, shoot):
    page.goto(keyed.url)
    page.fill("#key", KEY)
    fill(page, ("detect", "stray, cat"))
    page.click("#sample")
    says(page, re.compile(r"^2 found .*, and 2 unmatched"))
    assert texts(page, ".caption") == ["? (unmatched) <780>"] * 2 + ["1 stray", "2 cat"]
    assert texts(page, "#shown") == ["2 of 2 shown"] and "not counted" in "".join(texts(page, "#found .warning"))
    shoot("unmatched")


def test_a_confidence_is_rounded_down(page, server):
    page.goto(server.url)
    shown = {0: "0.00", 1e-9: "0.00", 0.29: "0.29", 0.8999: "0.89", 0.9859: "0.985", 1 - 1e-14: "0.9999999", 1: "1.00"}
    script = "async values => values.map((await import('./assets/results.js')).confidenceText)"
    assert page.evaluate(script, list(shown)) == list(shown.values())


def test_the_key_is_asked_for_and_never_copied(page, keyed, shoot, tmp_path):
    page.add_init_script("delete Navigator.prototype.clipboard")  # as on plain http
    page.goto(keyed.url)
    expect(page.locator("#key")).to_be_visible()
    fill(page, ("detect", "few"))
    page.click("#sample")
    says(page, "needs its API key")
    for wrong in ("barley", "ключ"):
        page.keyboard.insert_text(wrong)
        page.keyboard.press("Enter")
        says(page, "refused this API key")
    shoot("refused")
    page.keyboard.insert_text(f"{KEY} ")
    page.keyboard.press("Enter")
    says(page, "4 found")
    assert run_curl(page, tmp_path, LA_NEURON_API_KEY=KEY)["labels"] == ["few"] * 4
    page.locator(".query input").clear()
    page.keyboard.press("ControlOrMeta+V")
    assert "$LA_NEURON_API_KEY" in (pasted := page.input_value(".query input")) and KEY not in pasted


def test_what_a_proxy_may_answer(page, server, shoot):
    page.goto(server.url)
    page.click("#sample")
    says(page, "found by")
    box = {"detection": {"label": "a", "coordinates": [9, 9, 99, 99], "confidence": None}, "query": 0}
    late = {"error": "the deadline passed", "type": "DeadlineError", "status": 504}
    for status, content_type, body, words in [
        (200, "application/x-ndjson", json.dumps(box) + '\n{"detec', "broke off"),
        (200, "application/x-ndjson", f"{json.dumps(box)}\n{json.dumps(late)}\n", "The deadline passed. The dashed"),
        (200, "text/html", "<h1>Sign in</h1>", "did not come from la-neuron"),
        (413, "text/html", "<h1>Too large</h1>", "Choose a smaller picture"),
        (403, "application/json", '{"message": "Forbidden"}', "A proxy answered with status 403"),
        (502, "text/html", "<h1>Bad Gateway</h1>", "status 502. Check that the server behind it is running"),
    ]:
        reply = {"status": status, "content_type": content_type, "body": body}
        page.route("**/invocations*", lambda route, _, reply=reply: route.fulfill(**reply), times=1)
        page.click("#find")
        says(page, words)
    assert texts(page, ".mark") == []
    shoot("proxy")


@contextmanager
def relayed(server):
    """A URL that leads to the server, and a function that makes it look killed: it drops and refuses connections."""
    stopped = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as far, suppress(OSError):
                while not stopped.is_set():
                    for end in select.select([self.request, far], [], [], 0.02)[0]:
                        if not (data := end.recv(2**16)):
                            return
                        (far if end is self.request else self.request).sendall(data)

    def stop():
        stopped.set()
        relay.shutdown()
        relay.server_close()

    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, args=[0.02]).start()
    try:
        yield f"http://127.0.0.1:{relay.server_address[1]}", stop
    finally:
        stop()


def test_a_server_that_loads_streams_and_is_stopped(page, keyed, shoot):
    page.route("**/page.json", lambda route: route.fulfill(status=503))
    with relayed(keyed) as (url, stop), keyed.switched("slow"):
        page.goto(url)
        says(page, "The model is loading")
        shoot("loading")
        page.route("**/page.json", lambda route: route.fulfill(json={"needs_key": True, "demo_labels": None}))
        says(page, "The model is ready")
        assert page.is_hidden("#demo") and page.locator("option:disabled").count() == 0
        page.fill("#key", KEY)
        fill(page, ("detect", "crowd"))
        page.click("#sample")
        page.wait_for_selector(".unfinished .mark >> nth=2")
        assert page.text_content("#status") == "Looking…"
        shoot("streaming")
        page.click("#stop")
        says(page, "Stopped. The dashed boxes are unfinished")
        page.click("#find")
        page.wait_for_selector(".unfinished .mark")
        stop()
        says(page, re.compile("broke off.*The dashed boxes are unfinished"))
        expect(page.locator(".mark").first).to_have_css("border-style", "dashed")
        assert page.is_disabled("#save-json") and page.is_disabled("#save-drawing")
        shoot("cut")
        page.click("#find")
        says(page, "could not be reached. Check that it is running")


def within(inner, outer):
    return all(
        outer[at] - 1 <= inner[at] and inner[at] + inner[side] <= outer[at] + outer[side] + 1
        for at, side in (("x", "width"), ("y", "height"))
    )


def test_on_a_phone(page, server, shoot):
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    fill(page, ("detect", f"{'long' * 20} = circle, diamond"), ("point", "square"))
    upload(page, saved(Image.open(SAMPLE).crop((0, 88, 400, 448))))  # with shapes at its top and right edges
    says(page, "4 found")
    picture = page.locator("#picture").bounding_box()
    assert [within(each.bounding_box(), picture) for each in page.locator(".caption").all()] == [True] * 4
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    shoot("phone")
    page.click("#copy")
    expect(page.locator("#copied")).to_be_in_viewport()
    shoot("phone-results")
    upload(page, b"not a picture")
    says(page, "cannot show")
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)
    shoot("phone-error")


def test_a_crowd_has_a_caption_only_on_the_chosen_box(page, keyed, shoot):
    page.goto(keyed.url)
    page.fill("#key", KEY)
    fill(page, ("detect", "crowd"))
    page.press("#sample", "Enter")  # a pointer would rest on a box
    says(page, "300 found")
    assert texts(page, ".caption") == []
    page.locator(".mark").last.click()
    assert texts(page, ".caption") == ["300 crowd"]
    expect(page.locator(".row").last).to_be_in_viewport()
    shoot("crowd")


def test_the_api_browser_makes_a_call_with_a_key_behind_a_prefix(page, keyed, shoot):
    url, strays = behind_prefix(page, keyed)
    page.goto(f"{url}docs")
    page.click(".auth-wrapper .authorize")
    page.fill(".auth-container input", KEY)
    page.click(".auth-btn-wrapper .authorize")
    page.click(".btn-done")
    shoot("docs")
    page.click("[data-path='/invocations']")
    page.click(".try-out__btn")
    page.click(".execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"labels": [ "square" ]')
    assert strays == []
    command = page.inner_text(".curl-command pre").replace("/prefix/", "/")
    assert KEY not in command
    environment = {"PATH": os.environ["PATH"], "LA_NEURON_API_KEY": KEY}
    reply = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True).stdout
    assert json.loads(reply)["labels"] == ["square"]
    page.locator(".live-responses-table").scroll_into_view_if_needed()
    shoot("docs-tried")
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert "width=device-width" in page.get_attribute("[name=viewport]", "content")


def test_each_example_of_the_api_browser_runs_after_any_other_kind(page, server):
    def execute():
        with page.expect_response(lambda response: response.request.method == "POST") as sent:
            page.click(".execute")
        assert sent.value.status == 200
        expect(page.locator(".live-responses-table")).to_contain_text(sent.value.headers["x-request-id"])
        shown = page.inner_text(".live-responses-table")
        assert "Response body" in shown and not re.search('"error"|parse JSON|Unrecognized', shown), shown
        return sent.value.request, shown

    def run_examples(names):
        for name in reversed(names):
            page.select_option(".opblock-section-request-body .examples-select select", name)
            assert execute()[0].post_data_json == names[name]

    # Colouring each command and reply would take a fifth of this test's time.
    plain = "{ const start = SwaggerUIBundle; SwaggerUIBundle = how => start({ ...how, syntaxHighlight: false }); }"
    page.route("**/docs.js", lambda route: route.fulfill(response=(real := route.fetch()), body=plain + real.text()))
    page.goto(f"{server.url}/docs")
    page.click("[data-path='/invocations']")
    page.click(".try-out__btn")
    files = {"image/*": SAMPLE.read_bytes(), "application/pdf": saved(Image.open(SAMPLE).convert("RGB"), "PDF")}
    as_json, as_lines, image, pdf = "application/json", "application/jsonlines", *files
    for kind in (as_lines, image, pdf, as_json):
        page.select_option(".body-param-content-type select", kind)
        page.fill("[data-param-name=labels] input", "square" if kind in files else "")
        if kind in files:
            assert page.input_value("[type=file]") == ""  # or it would name a file that is no longer sent
            page.set_input_files("[type=file]", {"name": "a", "mimeType": kind, "buffer": files[kind]})
        assert execute()[1].count('"xyxy"') == (2 if kind == as_lines else 1), kind
    run_examples(REQUESTS)
    page.click("[data-path='/invocations']")
    page.click("[data-path='/v1/chat/completions']")
    page.click(".try-out__btn")
    run_examples(CHAT_REQUESTS)
