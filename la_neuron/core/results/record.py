"""The JSON object that a result is saved and sent as. docs/reference/formats.md describes it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import Detection, TokenDetail
from la_neuron.core.stats import Stats, StopReason
from la_neuron.core.validation import Schema, validated

FORMAT_VERSION = 1

# Each field of `Detection`, and the parallel list that holds it for boxes and for points.
_BOX_LISTS = {
    "coordinates": "xyxy",
    "label": "labels",
    "confidence": "confidence",
    "class_id": "class_id",
    "spelling": "spellings",
    "whole_image": "whole_image",
    "certainty": "certainty",
    "guessed": "class_is_guessed",
    "track_id": "live_track_id",
}
_POINT_LISTS = {
    "coordinates": "points",
    "label": "point_labels",
    "confidence": "point_confidence",
    "class_id": "point_class_id",
    "spelling": "point_spellings",
    "certainty": "point_certainty",
    "guessed": "point_class_is_guessed",
    "track_id": "point_live_track_id",
}
_AS_THEY_ARE = ("answer", "token_ids", "stop_reason", "classes", "unanswered", "notices")
_IDS = ("category_ids", "spare_categories")  # written only where the user gave ids
_MOMENT = {"frame": "frame", "seconds": "seconds", "timestamp": "live_arrival"}  # written only for a frame

_Side = Annotated[int, Field(gt=0, lt=2**31)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_Count = Annotated[int, Field(ge=0, lt=2**53)]
Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]
_Share = Annotated[float, Field(ge=0, le=1)]


class ResultRecord(Schema):
    model_config = ConfigDict(extra="ignore")  # users add keys of their own, so a new one of ours needs a rare name

    format_version: Literal[1] = Field(description="The version of this format.")
    image_size: tuple[_Side, _Side] = Field(description="The upright original's width and height, in pixels.")
    xyxy: list[tuple[Pixel, Pixel, Pixel, Pixel]] = Field(description="The boxes, as x1, y1, x2, y2 in pixels.")
    labels: list[str] = Field(description="Each box's class as it was asked for, or else the model's own words.")
    confidence: list[float | None] = Field(description="Each box's score, from 0 to 1. It is not calibrated.")
    class_id: list[int | None] = Field(description="Each box's index in `classes`, or null if it is none of them.")
    spellings: list[str] = Field(description="Each box's label as the model wrote it.")
    whole_image: list[bool] = Field(description="Whether each box covers nearly all the image, as false ones often do.")
    points: list[tuple[Pixel, Pixel]] = Field(description="The points, as x, y in pixels.")
    point_labels: list[str] = Field(description="Each point's label, as in `labels`.")
    point_confidence: list[float | None] = Field(description="Each point's score, as in `confidence`.")
    point_class_id: list[int | None] = Field(description="Each point's index in `classes`, or null.")
    point_spellings: list[str] = Field(description="Each point's label as the model wrote it.")
    answer: str = Field(description="The model's own text, box tokens included.")
    token_ids: list[int] = Field(description="The tokens of `answer`.")
    stop_reason: StopReason = Field(description="Why the answer ended. With any but `end`, boxes may be missing.")
    classes: list[str] = Field(description="The labels as they were asked for.")
    unanswered: list[str] = Field(description="The labels that no answer reached. They are unknown, not absent.")
    notices: list[str] = Field(description="Warnings about the image or the answer.")
    tokens: list[TokenDetail] = Field(description="Each token's probability and rivals, if `alternatives` was set.")
    stats: Stats = Field(description="What the answer cost, in tokens, passes and seconds.")
    category_ids: list[_Id] = Field(default_factory=list, description="Your own id for each class, if you gave ids.")
    spare_categories: dict[_Id, str] = Field(
        default_factory=dict, description="The placeholders and repeated names among the classes, by their ids."
    )
    certainty: list[_Share | None] = Field(
        default_factory=list, description="Each box's score for review, which also judges its edges by its size."
    )
    point_certainty: list[_Share | None] = Field(default_factory=list, description="Each point's score for review.")
    class_is_guessed: list[bool] = Field(
        default_factory=list, description="Whether each box's class is a guess from other words than were asked."
    )
    point_class_is_guessed: list[bool] = Field(default_factory=list, description="The same for each point's class.")
    # Only a live frame has these. No server sends them, so they stay out of its OpenAPI document.
    live_track_id: SkipJsonSchema[list[_Count | None]] = Field(default_factory=list)
    point_live_track_id: SkipJsonSchema[list[_Count | None]] = Field(default_factory=list)
    frame: SkipJsonSchema[_Count | None] = None
    seconds: SkipJsonSchema[float | None] = None
    live_arrival: SkipJsonSchema[float | None] = None

    def columns(self, lists: dict[str, str]) -> dict[str, list[Any]]:
        """The lists by field of `Detection`."""
        columns = {name: getattr(self, key) for name, key in lists.items()}
        # Earlier releases lack these, and a program written for them leaves them stale when it adds or drops a box.
        later = ("certainty", "guessed", "track_id")
        stale = [name for name in later if len(columns[name]) != len(columns["coordinates"])]
        return {name: column for name, column in columns.items() if name not in stale}

    @model_validator(mode="after")
    def _lists_agree(self) -> ResultRecord:
        for lists in (_BOX_LISTS, _POINT_LISTS):
            given = self.columns(lists)
            if len({len(column) for column in given.values()}) > 1:
                raise ValueError(f"{', '.join(lists[name] for name in given)} should be equally long")
        if any(id_ is not None and not 0 <= id_ < len(self.classes) for id_ in self.class_id + self.point_class_id):
            raise ValueError("a class id is outside classes")
        if self.category_ids and not len(self.classes) == len(self.category_ids) == len(set(self.category_ids)):
            raise ValueError("category_ids should hold an id of its own for each of classes")
        return self


def to_record(fields: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {"format_version": FORMAT_VERSION, "image_size": list(fields["image_size"])}
    for lists, points in ((_BOX_LISTS, False), (_POINT_LISTS, True)):
        found = [each for each in fields["detections"] if each.is_point == points]
        record |= {key: [getattr(each, name) for each in found] for name, key in lists.items()}
        record[lists["coordinates"]] = [list(each.coordinates) for each in found]
        if all(each.track_id is None for each in found):
            del record[lists["track_id"]]
    record |= {key: fields[name] for name, key in _MOMENT.items() if fields[name] is not None}
    record |= {name: fields[name] for name in _AS_THEY_ARE} | {name: fields[name] for name in _IDS if fields[name]}
    return record | {"tokens": [asdict(token) for token in fields["tokens"]], "stats": fields["stats"].to_dict()}


def from_record(data: object) -> dict[str, Any]:
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"this result has format version {version}, from a newer la-neuron. Upgrade to read it")
    record = validated(ResultRecord, data, InputError, "this is not a saved result")
    detections = [
        Detection(**dict(zip(columns, values, strict=True)))
        for columns in (record.columns(_BOX_LISTS), record.columns(_POINT_LISTS))
        for values in zip(*columns.values(), strict=True)
    ]
    same = (*_AS_THEY_ARE, *_IDS, "image_size", "tokens", "stats")
    keys = {name: name for name in same} | _MOMENT
    return {"detections": tuple(detections), **{name: getattr(record, key) for name, key in keys.items()}}


class Variant(Schema):
    """What decides a model's answers besides its weights. The chip, the buckets and the slots only round otherwise."""

    layers: tuple[int, int]  # of the vision encoder and the decoder
    dtype: str
    quantize: str | None
    max_patches: int  # past which an image is scaled down
