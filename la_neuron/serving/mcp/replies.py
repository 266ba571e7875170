"""What a tool answers: a result in few tokens, and a drawing that fits an agent's context."""

import io
from collections import Counter
from dataclasses import replace

from mcp.server.mcpserver import Image
from mcp.types import CallToolResult, ContentBlock, TextContent
from pydantic import BaseModel, Field

from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import Region, size_of
from la_neuron.core.results.boxes import Detection, is_unmatched
from la_neuron.core.results.drawing import confidence_text, label_text
from la_neuron.core.results.reading_order import reading_order
from la_neuron.core.results.result import Result

MAX_DETECTIONS = 200  # each costs the agent about 25 tokens
DRAWING_SIDE = 1024  # about the most that an agent's model takes without shrinking it again
JPEG_QUALITY = 85


class Found(BaseModel):
    label: str
    box: list[int] | None = Field(default=None, description="x1, y1, x2, y2 in the whole image's pixels")
    point: list[int] | None = Field(default=None, description="x, y in the whole image's pixels")
    confidence: float | None = Field(default=None, description="from 0 to 1; it ranks, and is not calibrated")


class Reply(BaseModel):
    image_size: list[int] = Field(description="width and height of the upright image, the frame of all coordinates")
    pages: int | None = Field(default=None, description="how many the PDF or TIFF has")
    text: str | None = Field(default=None, description="in reading order, with tabs between a table's cells")
    counts: dict[str, int] | None = Field(default=None, description="detections for each label that was answered")
    detections: list[Found] | None = None
    cut_off: bool = Field(description="the answer stopped early, so things may be missing")
    unanswered: list[str] = Field(description="labels that the model never reached: unknown, not absent")
    notices: list[str] = Field(description="what to know before you trust the answer")


def build_reply(result: Result, reads_text: bool, lists_detections: bool, pages: int | None) -> Reply:
    notices = list(result.notices)
    if result.cut_off:
        notices.append("to get the rest, ask again about smaller regions, or for fewer labels")
    if doubtful := dict.fromkeys(repr(each.label) for each in result if each.whole_image and not reads_text):
        notices.append(f"a box for {', '.join(doubtful)} covers nearly all that was searched, which often means 'none'")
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
    place = [round(at) for at in detection.coordinates]
    if detection.is_point:  # a click on the far edge would miss the screen
        point = [min(at, side - 1) for at, side in zip(place, result.image_size, strict=True)]
        return Found(label=label, point=point, confidence=confidence)
    return Found(label=label, box=place, confidence=confidence)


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
    """Some clients show the agent only the text, and some only the structured content, so each says everything."""
    content: list[ContentBlock] = [TextContent(type="text", text=reply.model_dump_json(exclude_none=True))]
    if drawing:
        content.append(Image(data=drawing, format="jpeg").to_image_content())
    return CallToolResult(content=content, structured_content=reply.model_dump(exclude_none=True))
