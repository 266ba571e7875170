"""Every setting that a call takes. docs/detecting.md has the table."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from la_neuron.decoding.settings import DecodeSettings
from la_neuron.errors import SettingsError
from la_neuron.validation import validated

TEXT_TASKS = ("ground_text", "detect_text")


class Settings(DecodeSettings):
    deadline: Annotated[float, Field(gt=0)] | None = None  # seconds from the call
    labels_per_prompt: Annotated[int, Field(ge=1)] = 10  # the real model breaks down at about 18
    ask_again: bool = True
    tile: Annotated[int, Field(ge=28)] | None = None
    tile_overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.25
    refine: bool = False
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.0
    dedupe_iou: Annotated[float, Field(gt=0, le=1)] | None = None
    drop_whole_image: bool = False


def read_settings(task: str, given: Mapping[str, object]) -> Settings:
    defaults = {"generation_mode": "slow"} if task in TEXT_TASKS else {}  # windows misread text badly
    settings = validated(Settings, {**defaults, **given}, SettingsError, "settings")
    if settings.refine and task not in ("ground_gui", "point"):
        raise SettingsError(f"refine is for ground_gui and point, not {task}. For small objects, use tile")
    if settings.refine and settings.tile:
        raise SettingsError("refine and tile are two ways to look closely. Choose one")
    return settings
