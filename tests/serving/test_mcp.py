"""The MCP server, as the real client sees it."""

import asyncio
import base64
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager

import numpy as np
import pytest
from mcp import Client, StdioServerParameters
from PIL import ExifTags, Image

from la_neuron import Detection, Result
from la_neuron.core.errors import CheckpointError, InputError
from la_neuron.core.settings import Paging
from la_neuron.serving.mcp import allowed_folders, replies
from la_neuron.serving.mcp.allowed_folders import Folders
from la_neuron.serving.mcp.server import ToolServer
from la_neuron.serving.mcp.tools import ModelLoader, Tools
from tests.support.media import greys, with_sample, write_pages
from tests.support.recorded import ROOT, SAMPLE, TINY
from tests.support.running import PATIENCE, wait_for
from tests.support.scripted import box, scripted

CAT = "<ref>cat</ref>" + box(100, 200, 300, 400)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "open").mkdir()
    Image.new("RGB", (400, 200), "grey").save(tmp_path / "open" / "a.png")
    return tmp_path / "open"


def launched(*arguments):
    words = ["-m", "la_neuron", "mcp", *map(str, arguments)]
    return Client(StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ), cwd=ROOT))


@asynccontextmanager
async def connected(load, folder, **settings):
    async with Client(ToolServer(Tools(ModelLoader(load), Folders([str(folder)]), settings, Paging()))) as client:
        yield client


def ask(script, folder, *calls, **settings):
    """The outcome of each (tool, arguments), about a.png unless it names another image."""

    async def session():
        async with connected(lambda: scripted(script), folder, **settings) as client:
            return [await client.call_tool(tool, {"image": "a.png"} | arguments) for tool, arguments in calls]

    return asyncio.run(session())


def reply(outcome):
    assert not outcome.is_error, outcome.content
    assert outcome.structured_content is None  # some clients would show the agent nothing else
    return json.loads(outcome.content[0].text)


def refusal(outcome):
    assert outcome.is_error
    return outcome.content[0].text


def drawing(outcome):
    return Image.open(io.BytesIO(base64.b64decode(outcome.content[1].data)))


@pytest.mark.slow
def test_the_real_client_lists_and_calls_the_tools_of_the_real_command(eager, folder):
    scene, region = with_sample()
    scene.save(folder / "scene.bmp")
    shutil.copy(SAMPLE, folder / "sample.png")

    async def session():
        async with launched(TINY, "--folder", folder, "--temperature", 0) as client:
            return (await client.list_tools()).tools, await asyncio.gather(
                client.call_tool("find_objects", {"image": "scene.bmp", "labels": ["circle"], "region": region}),
                client.call_tool("find_phrase", {"image": "sample.png", "phrase": "green square", "draw": True}),
                client.call_tool("point_at", {"image": (folder / "sample.png").as_uri(), "phrase": "circle"}),
            )

    tools, (objects, phrase, points) = asyncio.run(session())
    assert [tool.name for tool in tools] == ["find_objects", "find_phrase", "find_element", "point_at", "read_text"]
    for tool in tools:
        assert tool.annotations.read_only_hint and str(folder) in tool.description and not tool.output_schema
        assert all(argument["description"] for argument in tool.input_schema["properties"].values())
    for outcome, key, expected in [
        (objects, "box", eager.detect(scene, ["circle"], region=region, temperature=0).xyxy),
        (phrase, "box", eager.ground_multi(SAMPLE, "green square", temperature=0).xyxy),
        (points, "point", eager.point(SAMPLE, "circle", temperature=0).points),
    ]:
        assert [each[key] for each in reply(outcome)["detections"]] == expected.round().tolist() != []
    assert len(objects.content) == 1 and drawing(phrase).format == "JPEG"


def test_an_agent_gets_a_point_only_for_one_sure_element(folder):
    answers = {
        "Save": box(100, 200, 300, 400),
        "OK": box(0, 0, 99, 99) + box(500, 0, 599, 99),
        "Quit": "<box>None</box>",
    }

    def script(prompt, _):
        return next(f"<ref>{name}</ref>{boxes}" for name, boxes in answers.items() if name in prompt)

    replies_ = map(reply, ask(script, folder, *(("find_element", {"phrase": name}) for name in answers)))
    assert [(each["status"], each.get("point"), len(each["detections"])) for each in replies_] == [
        ("found", [80, 60], 1),
        ("ambiguous", None, 2),
        ("absent", None, 0),
    ]


NOISY_AND_ENDLESS = """
import os, sys, threading
from concurrent.futures import ThreadPoolExecutor
from la_neuron.cli import main
from la_neuron.cli.commands import mcp

def load(_):
    print("from Python")
    os.write(1, b"from a library\\n")
    ThreadPoolExecutor().submit(threading.Event().wait).result()  # as a download waits

mcp.open_detector = load
sys.exit(main.main())
"""


@pytest.mark.slow
def test_neither_the_handshake_nor_the_exit_waits_for_the_model_and_stdout_is_the_protocols(folder):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    command = [sys.executable, "-E", "-c", NOISY_AND_ENDLESS, "mcp", TINY, "--folder", folder]  # -E: buffered
    log = folder / "log"
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
    try:
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        print(json.dumps(request), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["result"]["serverInfo"]["name"] == "la-neuron"
        wait_for(lambda: "from a library" in log.read_text())
        assert (process.communicate(timeout=PATIENCE)[0], process.returncode) == ("", 0)
        assert "from Python" in log.read_text()
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["/no/such/model"], "there is no folder /no/such/model"),
        ([TINY, "--lora", "/no/such/adapter"], "there is no folder /no/such/adapter"),
        ([TINY, "--folder", "/no/such/photos"], "--folder '/no/such/photos' is not a folder"),
        ([TINY, "--folder", ""], "--folder '' is not a folder"),
        ([TINY, "--temperature", "-1"], "temperature"),
        ([TINY, "--slots", "0"], "slots"),
        ([TINY, "--dtype", "float3"], "float3"),
        ([TINY, "--concurrency", "2"], "is for a server"),
    ],
)
def test_a_mistake_in_the_command_fails_at_once(cli, folder, arguments, words):
    status, out, errors = cli("mcp", *arguments, "--folder", folder)
    assert (status, out) == (1, "") and words in errors


def test_the_missing_extra_is_named(cli, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp.server.mcpserver", None)
    status, _, errors = cli("mcp", TINY, "--folder", folder)
    assert status == 1 and "la-neuron[mcp]" in errors


def test_a_call_says_that_the_model_is_loading_or_why_it_failed(folder, monkeypatch):
    may_end = threading.Event()

    def load():
        may_end.wait(PATIENCE)
        raise CheckpointError("a tensor is missing")

    async def session():
        async with connected(load, folder) as client:
            monkeypatch.setattr("la_neuron.serving.mcp.tools.WAIT_SECONDS", 0.01)
            assert "still loading" in refusal(await client.call_tool("read_text", {"image": "a.png"}))
            assert "there is no file" in refusal(await client.call_tool("read_text", {"image": "b.png"}))
            monkeypatch.undo()
            may_end.set()
            assert "a tensor is missing" in refusal(await client.call_tool("read_text", {"image": "a.png"}))

    asyncio.run(session())


def test_calls_run_side_by_side_and_cancelling_frees_their_slots(folder):
    crowd = "<ref>cat</ref>" + "".join(box(3 * at, 0, 3 * at + 100, 500) for at in range(300))
    passes = []
    detector = scripted(crowd, lambda *_: passes.append(time.sleep(0.01)), slots=2)

    async def session():
        async with connected(lambda: detector, folder, generation_mode="slow", speculate=False) as client:
            asked = [{"image": "a.png", "labels": [label]} for label in ("cat", "dog")]
            calls = [asyncio.create_task(client.call_tool("find_objects", each)) for each in asked]
            await asyncio.to_thread(wait_for, lambda: detector.engine.free_slots == 0)
            for call in calls:
                call.cancel()
            await asyncio.to_thread(wait_for, lambda: detector.engine.free_slots == 2)

    asyncio.run(session())
    assert len(passes) < 1800  # which one whole answer takes


def test_each_kind_of_phrase_asks_its_own_question(folder):
    prompts = []
    calls = [("find_phrase", {"phrase": "cat", "kind": kind}) for kind in ("all", "one", "ui_element", "text")]
    ask(lambda prompt, _: prompts.append(prompt) or CAT, folder, *calls)
    for prompt, words in zip(prompts, ["all the instances", "a single", "the region", "the text"], strict=True):
        assert words in prompt


def test_coordinates_are_the_upright_images_and_a_point_stays_inside_it(folder):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (400, 200)).save(folder / "turned.jpg", exif=exif)
    [outcome] = ask(CAT + box(1000, 500), folder, ("find_phrase", {"image": "turned.jpg", "phrase": "cat"}))
    found, point = reply(outcome)["detections"]
    assert (reply(outcome)["image_size"], found["box"], point["point"]) == ([200, 400], [20, 80, 60, 160], [199, 200])


def test_text_comes_in_reading_order_from_the_page_asked_for(folder):
    write_pages(folder / "b.pdf", greys(3, (400, 200)))

    def script(_, brightness):
        last = f"<ref>{round(brightness * 255 / 20) + 1}</ref>" + box(210, 100, 300, 200)
        return last + "<ref>page</ref>" + box(100, 100, 200, 200)

    second, boxed, past = ask(
        script,
        folder,
        ("read_text", {"image": "b.pdf", "page": 2}),
        ("read_text", {"image": "b.pdf", "boxes": True}),
        ("read_text", {"image": "b.pdf", "page": 4}),
    )
    assert (reply(second)["text"], reply(second)["pages"]) == ("page 2", 3) and "detections" not in reply(second)
    assert [each["label"] for each in reply(boxed)["detections"]] == ["1", "page"]
    assert "Its last is page 3" in refusal(past)


def test_an_unmatched_box_is_marked_and_not_counted():
    found = (Detection("cat", (0, 0, 9, 9), 0.985, 0), Detection("<780>", (20, 0, 29, 9), 0.5))
    built = replies.build_reply(
        Result(found, (99, 99), classes=["cat"]), reads_text=False, lists_detections=True, pages=None
    )
    assert built.counts == {"cat": 1} and built.notices[0].startswith("1 unmatched and not counted")
    assert [(each.label, each.confidence) for each in built.detections] == [("cat", 0.98), ("<780> (unmatched)", 0.5)]


def test_what_is_in_doubt_is_passed_on(folder, monkeypatch):
    monkeypatch.setattr(replies, "MAX_DETECTIONS", 2)
    cats = box(0, 0, 1000, 1000) + "".join(box(100 * at, 0, 100 * at + 50, 500) for at in range(9))
    script = f"<ref>ant</ref><box>None</box><ref>cat</ref>{cats}<ref>dog</ref>{box(1, 2, 3, 4)}"
    call = "find_objects", {"labels": ["ant", "cat", "dog"]}
    answer = reply(*ask(script, folder, call, max_new_tokens=40, ask_again=False))
    assert answer["cut_off"] and "dog" in answer["unanswered"] and "dog" not in answer["counts"]
    assert answer["counts"]["ant"] == 0 and answer["counts"]["cat"] > len(answer["detections"]) == 2
    for words in ("cut off at max_new_tokens", "smaller regions", "means 'none': 'cat'", "the 2 most confident"):
        assert words in " ".join(answer["notices"])


@pytest.mark.parametrize(
    ("size", "region", "drawn", "notice"),
    [
        ((400, 200), None, (400, 200), None),
        ((2048, 100), None, (1024, 50), "the image scaled down at 1024×50"),
        ((900, 900), [500, 600, 660, 700], (320, 200), "(500 + 0.5 x, 600 + 0.5 y)"),
    ],
)
def test_a_drawing_is_small_and_says_how_it_maps_to_the_image(folder, size, region, drawn, notice):
    Image.new("RGB", size, "grey").save(folder / "a.png")
    [outcome] = ask(CAT, folder, ("find_objects", {"labels": ["cat"], "region": region, "draw": True}))
    told = [each for each in reply(outcome)["notices"] if "the drawing" in each]
    assert drawing(outcome).size == drawn and (notice in told[0] if notice else not told)
    pixels = np.asarray(drawing(outcome), int)
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 1] > 50)
    assert (columns.min(), rows.max()) == pytest.approx((0.1 * drawn[0], 0.4 * drawn[1]), abs=3)


def test_an_error_says_what_to_do(folder):
    (folder / "notes.txt").write_text("cat")
    (folder / "clip.mp4").write_bytes(b"\0\0\0\x18ftypisom")
    cases = {
        "did you mean 'region'": {"regoin": [0, 0, 9, 9]},
        "400×200 pixels, so the region": {"region": [500, 0, 600, 100]},
        "not as shares": {"region": [0, 0, 0.5, 0.5]},
        "Name at least one": {"labels": []},
        "valid list": {"labels": str(folder / "notes.txt")},
        "Leave page out": {"page": 2},
        "notes.txt is not an image": {"image": "notes.txt"},
        "Save the frame": {"image": "clip.mp4"},
        "--folder": {"image": "../a.png"},
    }
    outcomes = ask(CAT, folder, *(("find_objects", {"labels": ["cat"]} | each) for each in cases.values()))
    for words, outcome in zip(cases, outcomes, strict=True):
        assert words in refusal(outcome)


def test_a_label_is_never_opened_as_a_file(folder, tmp_path):
    (tmp_path / "classes.txt").write_text("secret")
    prompts, label = [], str(tmp_path / "classes.txt")
    ask(lambda prompt, _: prompts.append(prompt) or CAT, folder, ("find_objects", {"labels": [label]}))
    assert label in prompts[0]


@pytest.fixture
def guarded(folder, tmp_path, monkeypatch):
    """`open` and `second` may be read. `open-not` may not, and it is the working directory."""
    for name in ("open-not", "second", "open/deep"):
        (tmp_path / name).mkdir()
    for name in ("open-not/secret", "open/deep/my file", "open/~draft", "second/other"):
        (tmp_path / name).write_text(name)
    links = {"open/out": "open-not", "open/leak": "open-not/secret", "open/in": "second/other", "alias": "open"}
    for name, target in (links | {"open/loop": "open/loop"}).items():
        (tmp_path / name).symlink_to(tmp_path / target)
    os.mkfifo(folder / "pipe")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "open-not")
    return Folders(["~/alias", "../second"])


def test_files_under_the_folders_are_read_by_any_name(guarded, tmp_path):
    deep = ["deep/my file", "~/open/deep/../deep/my file", f"{tmp_path}/alias/deep/my file"]
    deep += [f"file://{host}{tmp_path}/open/deep/my%20file" for host in ("", "localhost")]
    assert {guarded.read(name) for name in deep} == {b"open/deep/my file"}
    assert [guarded.read(name) for name in ("other", "in", "~draft")] == [b"second/other"] * 2 + [b"open/~draft"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("{}/open-not/secret", "leads outside"),
        ("{}/open-not/absent", "leads outside"),
        ("../open-not/secret", "leads outside"),
        ("~/open-not/secret", "leads outside"),
        ("{}/open/leak", "leads outside"),
        ("{}/open/out/secret", "leads outside"),
        ("file://{}/open/%2e%2e/open-not/secret", "leads outside"),
        ("loop/../out/secret", "broken link|no file"),  # some Pythons stop resolving links at a loop
        ("secret", "there is no file"),
        ("file://elsewhere.invalid{}/open/a.png", "opens no URL"),
        ("https://elsewhere.invalid/a.png", "opens no URL"),
        ("data:image/png;base64,AAAA", "opens no URL"),
        ("pipe", "is a pipe"),
        ("deep", "Name one file in it: 'my file'"),
        ("a\0.png", "cannot read"),
    ],
)
def test_nothing_else_is_read(guarded, tmp_path, name, words):
    with pytest.raises(InputError, match=words):
        guarded.read(name.format(tmp_path))


def test_a_huge_file_is_refused(guarded, folder):
    os.truncate(folder / "a.png", allowed_folders.MAX_FILE_MIB * 2**20 + 1)
    with pytest.raises(InputError, match="larger than"):
        guarded.read("a.png")
