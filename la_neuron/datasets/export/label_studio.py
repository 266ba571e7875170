"""Results as Label Studio's tasks with predictions, and the labelling configuration that goes with them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from la_neuron.core.results.result import Result
from la_neuron.datasets.export.folder import new_folder
from la_neuron.datasets.export.selection import Selection
from la_neuron.datasets.formats.tools import PERCENT
from la_neuron.datasets.saved.doubt import faults_of, least_certainty
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import SavedRun, reads_text

LOCAL_FILES = "/data/local-files/?d="  # and then the path from Label Studio's document root, which is / by default
MODEL_VERSION = "la-neuron"


def write_label_studio(selection: Selection, out: Path) -> int:
    local = LOCAL_FILES + quote(bytes(out.resolve() / "images").lstrip(b"/"))
    prefix = selection.options.image_url or (f"{selection.address}/images" if selection.address else local)
    names = {id_: name for name, id_ in selection.class_ids.items()}
    # A stray point among boxes is a broken box, and a second control for it would spoil Label Studio's COCO export.
    count, is_pointing = 0, selection.run.points > selection.run.boxes
    with new_folder(out, selection) as folder, (folder.path / "tasks.json").open("w") as tasks:
        tasks.write("[")
        for count, source in enumerate(selection.with_sources(selection.for_training(with_points=is_pointing)), 1):
            name = folder.save_image(source).name
            # Label Studio opens an s3:// address as it stands, and leaves any other to the browser.
            url = f"{prefix.rstrip('/')}/{name if prefix.startswith('s3://') else quote(name)}"
            tasks.write(("\n" if count == 1 else ",\n") + json.dumps(_task(url, source.origin, source.result, names)))
        tasks.write("\n]\n")
        selection.refuse_empty(count)
        config = _config([names[id_] for id_ in sorted(names)], is_pointing, selection.run)
        (folder.path / "label_config.xml").write_text(config, encoding="utf-8", errors="xmlcharrefreplace")
    return count


def _task(url: str, origin: Origin, result: Result, names: dict[int, str]) -> dict[str, Any]:
    """Label Studio hands `data` back with the corrections, so the hash in it finds the image again."""
    source = origin.image.encode(errors="backslashreplace").decode()
    data = {
        "image": url,
        "source": source,
        "sha256": origin.sha256,
        **origin.place,
        "doubt": ", ".join(faults_of(result)) or "no fault",
    }
    prediction = {"model_version": MODEL_VERSION, "result": list(_regions(origin, result, names))}
    certainty = least_certainty(result)
    return {"data": data, "predictions": [prediction | ({} if certainty is None else {"score": certainty})]}


def _regions(origin: Origin, result: Result, names: dict[int, str]) -> Iterator[dict[str, Any]]:
    width, height = result.image_size
    for number, each in enumerate(result):
        assert each.class_id is not None
        x, y, *end = (at * PERCENT / side for at, side in zip(each.coordinates, result.image_size * 2, strict=False))
        control, kind = ("point", "keypointlabels") if each.is_point else ("label", "rectanglelabels")
        place = {"x": x, "y": y} | ({"width": end[0] - x, "height": end[1] - y, "rotation": 0} if end else {"width": 1})
        region = {"id": f"r{number}", "to_name": "image", "original_width": width, "original_height": height}
        region |= {"image_rotation": 0} | ({} if each.confidence is None else {"score": each.confidence})
        if each.label != names[each.class_id] and not reads_text(origin):
            region["meta"] = {"text": [each.label]}  # the model's own words for a box of no class
        yield region | {"from_name": control, "type": kind, "value": place | {kind: [names[each.class_id]]}}
        if reads_text(origin):
            yield region | {"from_name": "text", "type": "textarea", "value": place | {"text": [each.label]}}


def _config(labels: list[str], is_pointing: bool, run: SavedRun) -> str:
    view = ElementTree.Element("View")
    controls = {"label": "RectangleLabels"} if run.boxes or not is_pointing else {}
    for name, tag in (controls | ({"point": "KeyPointLabels"} if is_pointing else {})).items():
        control = ElementTree.SubElement(view, tag, name=name, toName="image")
        control.extend(ElementTree.Element("Label", value=label) for label in labels)
    if run.reads_text:
        shown = {"perRegion": "true", "displayMode": "region-list", "editable": "true", "maxSubmissions": "1"}
        ElementTree.SubElement(view, "TextArea", shown, name="text", toName="image")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
