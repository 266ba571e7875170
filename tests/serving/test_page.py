"""The page at `/`, in real Chromium."""

import pytest

from la_neuron.results.drawing import confidence_text
from tests.serving.running import encoded, scripted_server
from tests.support.recorded import SAMPLE, SHAPES

MARKUP = "<img src=x onerror=document.title=1><b>x</b>"
DROP = """encoded => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(encoded), letter => letter.charCodeAt(0))], "a.png"));
    document.querySelector("#drop").dispatchEvent(new DragEvent("drop", {dataTransfer: data, bubbles: true}));
}"""


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 820, "height": 600}) as opened:
        faults = []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.set_default_timeout(120_000)
        yield opened
        assert faults == []


def test_a_dropped_picture_gets_its_boxes(page, server, eager, tmp_path):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    page.fill("#query", ", ".join(SHAPES))
    page.evaluate(DROP, encoded(SAMPLE))
    page.wait_for_selector("#status:has-text('found by')")
    page.screenshot(path=tmp_path / "page.png")  # docs/images/page.png is a copy
    expected, origin = eager.detect(SAMPLE, SHAPES), page.locator("#picture").bounding_box()
    assert page.locator(".mark").all_text_contents() == expected.labels
    rows = [f"{each.label} {confidence_text(each.confidence)}" for each in expected]
    assert page.locator("#found li").all_text_contents() == rows
    for mark, box in zip(page.locator(".mark").all(), expected.xyxy, strict=True):
        drawn = mark.bounding_box()
        left, top = drawn["x"] - origin["x"], drawn["y"] - origin["y"]
        assert [left, top, left + drawn["width"], top + drawn["height"]] == pytest.approx(box, abs=1)
    assert all(url.removeprefix("blob:").startswith(server.url) for url in fetched)


def test_a_label_that_looks_like_html_stays_text(page, server):
    page.goto(server.url)
    page.set_input_files("#file", SAMPLE)
    page.wait_for_selector("#stage")
    page.fill("#query", f"{MARKUP} = circle, {MARKUP}!")  # the second comes back in a notice
    page.click("button")
    page.wait_for_selector("#status:has-text('found by')")
    assert MARKUP in page.locator(".mark").all_text_contents() and MARKUP in page.text_content("#status")
    page.fill("#query", f"{MARKUP} = a, b = a")
    page.click("button")
    assert MARKUP in page.text_content("#status.error")
    assert (page.locator("img").count(), page.locator("b").count(), page.title()) == (1, 0, "la-neuron")


def test_it_asks_for_the_key_and_draws_boxes_as_they_come(page, tmp_path):
    with scripted_server(tmp_path, api_key="sesame") as server, server.ready().switched("slow"):
        page.goto(server.url)
        page.fill("#query", "crowd")
        page.set_input_files("#file", SAMPLE)
        page.fill("#key", "sesame")
        page.click("button")
        page.wait_for_selector(".mark >> nth=2")
        assert page.text_content("#status") == "Looking…"
