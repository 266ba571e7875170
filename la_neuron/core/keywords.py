"""The keywords of public calls, for editors and type checkers. scripts/write_keywords.py writes this file."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict


class SettingsKeywords(TypedDict, total=False):
    generation_mode: Literal["hybrid", "fast", "slow"]
    """fast (a box a step), slow (a token a step) or hybrid (fast unless unsure); text tasks use slow (default
    'hybrid')"""
    temperature: float
    """sampling temperature; 0 takes the best token (default 0.7)"""
    top_p: float | None
    """nucleus sampling; 1 turns it off (default 0.9)"""
    top_k: int | None
    """sample among this many best tokens; 0 turns it off"""
    repetition_penalty: float
    """penalty on tokens seen before; 1 is none (default 1.1)"""
    max_new_tokens: int
    """the most tokens in each prompt's answer (default 2048)"""
    seed: int
    """the sampling seed; the same call with the same seed gives the same answer (default 0)"""
    guards: bool
    """stop an answer that begins to loop; without this, the tokens are exactly the official code's (default True)"""
    speculate: bool
    """speculative decoding, which gives the same tokens in fewer passes (default True)"""
    accept_above: float | None
    """accept a draft token unverified if its probability is at least this; it can change the answer"""
    alternatives: int | None
    """record each token's probability, and this many of the next most likely tokens"""
    min_confidence: float
    """drop detections with a lower confidence (default 0.0)"""
    dedupe_iou: float | None
    """IoU threshold for per-class NMS"""
    drop_whole_image: bool
    """drop boxes that cover nearly the whole image (default False)"""
    deadline: float | None
    """stop after this many seconds, and return the boxes found so far"""
    labels_per_prompt: int
    """more labels than this are split over several prompts (default 10)"""
    ask_again: bool
    """ask again for labels that an answer never reached (default True)"""
    region: Collection[float] | None
    """search only this window, x1, y1, x2, y2; boxes are still in the whole image's pixels"""
    tile: int | None
    """also search overlapping tiles of this many pixels a side"""
    tile_overlap: float
    """the fraction of a tile that overlaps its neighbour (default 0.25)"""
    refine: bool
    """for ground_gui and point: ask again on a full-resolution crop (default False)"""


class PagingKeywords(TypedDict, total=False):
    dpi: float
    """the resolution at which a PDF's pages are rendered (default 150)"""
    stride: int
    """take every Nth frame of a video (default 1)"""
    pages: str | int | Collection[int] | None
    """take only these pages of a PDF or a TIFF, such as 1-3,7,10-"""
    start: float | str | None
    """take a video's frames from this time on, in seconds or as 1:30 or 0:01:30.5"""
    end: float | str | None
    """take only the frames before this time; stop a stream then"""
    fps: float | None
    """take this many frames for each second of a video, or all if it has fewer"""


class EngineKeywords(TypedDict, total=False):
    slots: int | None
    """how many requests run at once (default: an artifact's slots, 8 on a CPU, what fits on a GPU)"""
    prompt_budget: int
    """prefill tokens between two decode steps of the running requests (default 2048)"""
    draft_rows: int | None
    """the tokens of a pass that each request may fill with drafts (default: as many as save time)"""
    feature_cache_bytes: int
    """the size of the cache of the vision encoder's outputs (default 268435456)"""


class CompilerKeywords(TypedDict, total=False):
    compiler_args: str
    """more flags for neuronx-cc, as --compiler-args="-O1" (default '')"""
    workers: int | None
    """compiler processes at once (default: what memory allows)"""
    optimize_layouts: bool
    """let the compiler choose the weights' layout in memory (default True)"""
    check: bool
    """check each graph for operations that the compiler is known to refuse (default True)"""
    progress: bool
    """show progress (default True)"""


class DrawKeywords(TypedDict, total=False):
    labels: bool
    """write each detection's label (default True)"""
    confidence: bool
    """write each detection's confidence (default True)"""
    line_width: int | None
    """in pixels (default: follows the image's size)"""
    font_size: int | None
    """in pixels (default: follows the image's size and the number of captions)"""
    colours: str | tuple[int, int, int] | Mapping[str, str | tuple[int, int, int]] | None
    """one for all, or one for each label: a name, #rrggbb or (red, green, blue)"""


class ExportKeywords(TypedDict, total=False):
    min_confidence: float
    """drop detections with a lower confidence (default 0.0)"""
    dedupe_iou: float | None
    """IoU threshold for per-class NMS"""
    drop_whole_image: bool
    """drop boxes that cover nearly the whole image (default False)"""
    images: str | Path | None
    """the images' folder, if they have moved since the run"""
    classes: Any
    """the classes to export, in order, or a file of them; new=old renames or merges"""
    val_share: float
    """the fraction of images kept for validation; for coco and locateanything, none unless given (default 0.2)"""
    fps: float
    """for video: how many still images to show each second (default 1.0)"""
    partial: bool
    """export a run that is not finished (default False)"""
    keep_cut_off: bool
    """also export images whose answer was cut off (default False)"""
    keep_unanswered: bool
    """also export images in which a class is unknown (default False)"""
    keep_whole_image: bool
    """also export images with a box over nearly all of them (default False)"""
    keep_unmatched: bool
    """also export boxes whose label matches no class, as new classes (default False)"""
    keep_missing: bool
    """for a COCO file or a table: do not look for the images (default False)"""
    track: bool
    """give each object an id across a video's frames, and count them (default False)"""
    lost_seconds: float | None
    """with --track: how long an object may hide and keep its id (default: 1, or three frames if longer)"""
    masks: bool
    """give each object a mask, by SAM 2; yolo-seg and yolo-obb imply it (default False)"""
    tighten: bool
    """replace each of the model's boxes with the bounds of its mask (default False)"""
    mask_model: str | Path
    """the SAM 2 that makes masks: a hub id or a folder (default 'facebook/sam2.1-hiera-tiny')"""
    thresholds: str | Path | dict[str, Any] | None
    """the lowest confidence for each class: a file from `eval`, or cat=0.9,dog=0.8"""
    doubtful: int | None
    """export only the N images that most need a review"""
    sample: int | None
    """export only N images picked at random, to make the truth from"""
    corrections: str | Path | Sequence[str | Path]
    """a labelling tool's export, whose boxes replace the model's; may be repeated (default [])"""
    only_corrected: bool
    """export only the images that are in the corrections (default False)"""
    image_url: str | None
    """for label-studio: the URL at which it finds the images' folder"""


class ScoringKeywords(TypedDict, total=False):
    iou: float
    """the IoU with a true box at which a box counts as right (default 0.5)"""
    precision: float | None
    """choose thresholds for this precision, not the best F1"""
    thresholds: str | Path | None
    """save the thresholds to this file, for `export`"""
    report: str | Path | None
    """write a report to this HTML file"""
    images: str | Path | None
    """the images' folder, if they have moved"""
    partial: bool
    """score or count a run that is not finished (default False)"""
