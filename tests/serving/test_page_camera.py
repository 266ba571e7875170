"""The page's camera, which is Chromium's fake one, playing a circle that moves past a square."""

import json
import re
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.conftest import QUIET
from tests.serving.test_page import PHONE, download, drawn_boxes, expect, fill, page, says, shoot, texts  # noqa: F401

WIDTH, HEIGHT, SQUARE = 448, 336, (190, 220, 270, 300)
# Keeps what the page is given and what it sends where a test can see them.
SPY = """
    const [grant, send] = [navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices), fetch];
    Object.assign(window, {tracks: [], sent: 0, grant});
    navigator.mediaDevices.getUserMedia = async (wishes) => {
        const stream = await window.grant(wishes);
        tracks.push(...stream.getTracks());
        return stream;
    };
    window.fetch = (address, options) => ((sent += address.startsWith("invocations")), send(address, options));
"""
HIDE = "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"


@pytest.fixture(scope="module")
def browser(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("camera") / "shapes.y4m"
    with av.open(str(path), "w") as video:
        stream = video.add_stream("wrapped_avframe", rate=10, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for step in [*range(50), *range(50, 0, -1)]:
            pen = ImageDraw.Draw(frame := Image.new("RGB", (WIDTH, HEIGHT), "white"))
            pen.ellipse((20 + 6 * step, 60, 110 + 6 * step, 150), fill=(220, 40, 40))
            pen.rectangle(SQUARE, fill=(40, 170, 60))
            video.mux(stream.encode(av.VideoFrame.from_image(frame)))
    fake = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    arguments = [*QUIET, *fake, f"--use-file-for-fake-video-capture={path}"]
    with browser.browser_type.launch(executable_path=program, args=arguments) as launched:
        yield launched


@pytest.fixture
def ready(page, server):  # noqa: F811
    page.add_init_script(SPY)
    page.goto(server.url)
    fill(page, ("detect", "circle, square"))
    return page


def until(tab, condition):
    """The page's policy forbids the `eval` that `wait_for_function` needs."""
    for _ in range(1200):
        if outcome := condition():
            return outcome
        tab.wait_for_timeout(50)
    pytest.fail("it never happened")


def live_box(tab, label):
    """In shares of the video, read in one go, as each answer replaces the marks."""
    script = """label => {
        const mark = [...document.querySelectorAll(".caption")].find(each => each.textContent.endsWith(label));
        if (!mark) return null;
        const [box, all] = [mark.previousSibling, document.querySelector("#video")].map(e => e.getBoundingClientRect());
        return [(box.left - all.x) / all.width, (box.top - all.y) / all.height,
                (box.right - all.x) / all.width, (box.bottom - all.y) / all.height];
    }"""
    return np.array(until(tab, lambda: tab.evaluate(script, label)))


def states(tab):
    return tab.evaluate("tracks.map(track => track.readyState)")


def test_boxes_follow_the_video_and_stop_keeps_the_last_frame(ready, shoot):  # noqa: F811
    ready.click("#camera")
    first = live_box(ready, "circle")
    expect(ready.locator("#rate")).to_contain_text(re.compile(r"\d ms"))
    shoot("camera-1")
    until(ready, lambda: abs(live_box(ready, "circle")[0] - first[0]) > 0.2)
    shoot("camera-2")
    for name in ("desktop", "phone"):
        assert live_box(ready, "square") * ([WIDTH, HEIGHT] * 2) == pytest.approx(SQUARE, abs=10), name
        ready.set_viewport_size(PHONE)
    shoot("camera-phone")
    assert ready.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    expect(ready.locator("#save-json")).to_be_disabled()
    ready.locator("#slider").fill("5")
    expect(ready.locator("#shown")).to_have_text(re.compile("^[01] of 2"))
    ready.locator("#slider").fill("0")
    fill(ready, ("detect", "circle"))
    expect(ready.locator("#found h2")).to_have_text("Labels: circle")

    ready.click("#camera")
    says(ready, "The camera is off. 1 found")
    shoot("camera-stopped")
    assert states(ready) == ["ended"] and ready.locator("#video").is_hidden()
    name, saved = download(ready, "#save-json")
    [box] = json.loads(saved)["xyxy"]
    assert name == "camera.json" and drawn_boxes(ready, WIDTH)[0] == pytest.approx(box, abs=2)
    row = ready.evaluate(
        f"[...document.querySelector('#picture').getContext('2d').getImageData(0, 105, {WIDTH}, 1).data]"
    )
    red = np.flatnonzero(np.array(row[1::4]) < 128)
    assert (red[0], red[-1]) == pytest.approx(box[::2], abs=10)
    ready.reload()
    expect(ready.locator(".mark")).to_have_count(1)


def test_it_asks_one_at_a_time_pauses_when_hidden_and_outlasts_faults(ready):
    held = []
    ready.route("**/invocations*", lambda route: held.append(route))
    ready.click("#camera")
    until(ready, lambda: held)
    ready.wait_for_timeout(300)
    assert len(held) == 1
    held.pop().fulfill(status=429, json={"status": 429, "error": "the server is busy"}, headers={"retry-after": "1"})
    says(ready, "The server is busy. The camera keeps trying.")
    until(ready, lambda: held).pop().abort()
    says(ready, "Check that it is running. The camera keeps trying.")
    until(ready, lambda: held)
    ready.evaluate(HIDE, True)
    held.pop().continue_()
    expect(ready.locator("#status")).to_have_text("The camera is on.")
    ready.wait_for_timeout(500)
    assert ready.evaluate("sent") == 3 and texts(ready, ".label")
    ready.evaluate(HIDE, False)
    until(ready, lambda: held).pop().abort()
    expect(ready.locator(".mark")).to_have_count(0)


def test_boxes_fit_after_the_camera_is_turned(ready):
    ready.evaluate("""() => {
        const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
        const paint = () => {
            Object.assign(pen, {fillStyle: "white"}).fillRect(0, 0, 336, 336);
            Object.assign(pen, {fillStyle: "#28aa3c"}).fillRect(100, 120, 70, 70);
        };
        // A new size blanks the canvas, and the demo model sees squares in a black frame.
        window.turn = (width, height) => paint(Object.assign(canvas, {width, height}));
        turn(336, 224);
        setInterval(paint, 50);
        window.grant = async () => canvas.captureStream();
    }""")
    ready.click("#camera")
    live_box(ready, "square")
    ready.evaluate("turn(224, 336)")
    until(ready, lambda: (box := ready.locator("#video").bounding_box())["height"] > box["width"])
    assert live_box(ready, "square") * ([224, 336] * 2) == pytest.approx([100, 120, 170, 190], abs=8)


def test_the_camera_is_released_however_it_ends(ready):
    fill(ready, ("detect", ""))
    endings = (
        lambda: ready.evaluate("dispatchEvent(new Event('pagehide'))"),
        lambda: ready.evaluate("tracks.at(-1).dispatchEvent(new Event('ended'))"),
        lambda: ready.click("#sample"),
    )
    for count, end in enumerate(endings, 1):
        ready.click("#camera")
        says(ready, "The camera is on. Now say what to find.")
        assert ready.evaluate("sent") == 0
        end()
        expect(ready.locator("#picture")).to_be_visible()
        assert states(ready) == ["ended"] * count
        if count == 2:
            says(ready, "The camera was disconnected.")
    ready.evaluate(
        "() => { const ask = grant; grant = (wish) => new Promise(go => (window.allow = () => go(ask(wish)))) }"
    )
    ready.click("#camera")
    ready.click("#camera")
    ready.evaluate("allow()")
    until(ready, lambda: states(ready) == ["ended"] * 4)


def test_it_says_why_there_is_no_camera(ready):
    for name, words in {"NotAllowed": "no permission", "NotFound": "No camera", "NotReadable": "other program"}.items():
        ready.evaluate("name => { grant = () => Promise.reject(new DOMException('', name)) }", f"{name}Error")
        ready.click("#camera")
        says(ready, words)
        expect(ready.locator("#camera")).to_have_text("Use the camera")
    ready.evaluate("() => { Object.defineProperty(window, 'isSecureContext', {value: false}) }")
    ready.click("#camera")
    says(ready, "https")
