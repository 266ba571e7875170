"""What a tool answers: a result in few tokens, and a drawing that fits an agent's context."""

import io
from collections import Counter
from dataclasses import replace

from mcp.server.mcpserver import Image
from mcp.types import CallToolResult, ContentBlock, TextContent
from pydantic import BaseModel

from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import Region, size_of
from la_neuron.core.results.boxes import Detection, is_unmatched
from la_neuron.core.results.drawing import confidence_text, label_text
from la_neuron.core.results.element import Status, pixel_at
from la_neuron.core.results.reading_order import reading_order
from la_neuron.core.results.result import Result

MAX_DETECTIONS = 200  # each costs the agent about 25 tokens
DRAWING_SIDE = 1024  # about the most that an agent's model takes without shrinking it again
JPEG_QUALITY = 85


class Found(BaseModel):
    label: str
    box: list[int] | None = None
    point: list[int] | None = None
    confidence: float | None = None


class Reply(BaseModel):
    """docs/reference/mcp.md explains the keys."""

    status: Status | None = None
    point: tuple[int, int] | None = None
    image_size: list[int]
    pages: int | None = None
    text: str | None = None
    counts: dict[str, int] | None = None
    detections: list[Found] | None = None
    cut_off: bool
    unanswered: list[str]
    notices: list[str]


def build_reply(result: Result, reads_text: bool, lists_detections: bool, pages: int | None) -> Reply:
    notices = list(result.notices)
    if result.cut_off:
        notices.append("to get the rest, ask again about smaller regions, or for fewer labels")
    if result.unmatched:
        notices.append(f"{result.unmatched:,} unmatched and not counted: the model gave a label that was not asked for")
    matched = Counter(each.label for each in result if not is_unmatched(each, result.classes))
    shown = list(result)
    if lists_detections and len(shown) > MAX_DETECTIONS:
        notices.append(f"these are the {MAX_DETECTIONS} most confident of {len(shown):,}. Use region for the others")
        shown = sorted(shown, key=lambda each: -(each.confidence or 0))[:MAX_DETECTIONS]
    absent = {name: 0 for name in result.classes if name not in result.unanswered}
    return Reply(
        image_size=list(result.image_size),
        pages=pages,
        text=reading_order(result) if reads_text else None,
        counts=None if reads_text else absent | matched,
        detections=[_found(each, result) for each in shown] if lists_detections else None,
        cut_off=result.cut_off,
        unanswered=result.unanswered,
        notices=notices,
    )


def _found(detection: Detection, result: Result) -> Found:
    label = label_text(detection, result.classes)
    confidence = None if detection.confidence is None else float(confidence_text(detection.confidence))
    if detection.is_point:
        return Found(label=label, point=list(pixel_at(detection, result.image_size)), confidence=confidence)
    return Found(label=label, box=[round(at) for at in detection.coordinates], confidence=confidence)


def draw_window(result: Result, picture: Picture, window: Region) -> tuple[bytes, list[str]]:
    """A JPEG of the part that was searched, and a notice if its pixels are not those of the coordinates."""
    (left, top), size = window[:2], size_of(window)
    canvas = picture.upright.crop(window)
    canvas.thumbnail((DRAWING_SIDE, DRAWING_SIDE))  # first, so that the captions stay readable
    inside = replace(result, detections=tuple(each.moved(-left, -top) for each in result), image_size=size)
    drawing = inside.draw(canvas)
    drawing.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    if drawing.size == size == picture.size:
        return buffer.getvalue(), []
    subject = "the image" if size == picture.size else f"the region {list(window)}"
    scale = max(size) / max(drawing.size)
    change = "" if scale == 1 else " scaled down" if scale > 1 else " enlarged"
    return buffer.getvalue(), [
        f"the drawing shows {subject}{change} at {drawing.width}×{drawing.height}, and the coordinates are not its "
        f"pixels: its (x, y) is ({left} + {scale:.4g} x, {top} + {scale:.4g} y) in the image"
    ]


def tool_result(reply: Reply, drawing: bytes | None) -> CallToolResult:
    """It has no structured content: given that, some clients drop the rest, and with it the drawing."""
    content: list[ContentBlock] = [TextContent(type="text", text=reply.model_dump_json(exclude_none=True))]
    if drawing:
        content.append(Image(data=drawing, format="jpeg").to_image_content())
    return CallToolResult(content=content)
