"""Bucket profiles: the sizes that graphs are compiled for."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from la_neuron.core.errors import ProfileError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.core.storage.text import decode_text
from la_neuron.core.validation import Schema, suggestion, validated
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, STEP_ROWS
from la_neuron.engine.checkpoint.source import PathLike

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


MAX_PATCHES = 32_768
MAX_SLOTS = 256
MAX_BUCKETS = 32
MAX_WINDOW_ROWS = 256  # about where a pass on a NeuronCore stops being bound by reading the weights
MAX_PROFILE_BYTES = 2**16
SHORTEST_PROMPT = 40  # tokens, with a one-token image and a one-token label


def log2_buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two, then `largest`. A power just under `largest` is left out: it would save too little."""
    if smallest == largest:
        return [largest]
    return [*(2**power for power in range(int(math.log2(smallest)), round(math.log2(largest)))), largest]


def _expand_range(axis: Any) -> Any:
    if not isinstance(axis, dict):
        return [axis] if isinstance(axis, int) else axis
    if set(axis) != {"min", "max"}:
        raise ValueError(f"a range has the keys min and max, not {', '.join(map(str, axis)) or 'none'}")
    if not all(type(end) is int for end in axis.values()) or not 0 < axis["min"] <= axis["max"] <= MAX_PATCHES:
        raise ValueError(
            f"a range needs whole numbers with 0 < min <= max <= {MAX_PATCHES}, "
            f"not min = {axis['min']!r}, max = {axis['max']!r}"
        )
    return log2_buckets(axis["min"], axis["max"])


Buckets = Annotated[
    tuple[StrictInt, ...],
    Field(min_length=1, max_length=MAX_BUCKETS),
    BeforeValidator(_expand_range),
    AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
]


class Profile(Schema):
    description: str = ""
    patches: Buckets
    context_rows: Buckets
    cache_length: Buckets
    slots: Annotated[StrictInt, Field(ge=1, le=MAX_SLOTS)] = 1
    batch: Buckets = (1,)  # of the window graph; 1 and `slots` are always added
    window_rows: Buckets = (STEP_ROWS,)  # of the window graph, for lookahead; 12 is always added
    token_batch: Buckets = (1,)
    answer_tokens: Annotated[StrictInt, Field(ge=1)] = 256

    @property
    def prompt_room(self) -> int:
        """The most tokens that a prompt can have, its image included."""
        return self.cache_length[-1] - STEP_ROWS - self.answer_tokens

    @model_validator(mode="after")
    def _sizes_are_possible(self) -> "Profile":
        limits = {
            "patches": (PATCHES_PER_TOKEN, MAX_PATCHES),
            "context_rows": (STEP_ROWS, self.cache_length[-1]),
            "cache_length": (2 * STEP_ROWS, MAX_SEQUENCE),
            "batch": (1, self.slots),
            "window_rows": (STEP_ROWS, MAX_WINDOW_ROWS),
            "token_batch": (1, self.slots),
        }
        for axis, (least, most) in limits.items():
            for size in getattr(self, axis):
                if not least <= size <= most:
                    raise ValueError(f"{axis} should be between {least} and {most}, not {size}")
        if any(size % PATCHES_PER_TOKEN for size in self.patches):
            raise ValueError(f"patches should be multiples of {PATCHES_PER_TOKEN}, not {list(self.patches)}")
        if self.prompt_room < SHORTEST_PROMPT:
            raise ValueError(
                f"answer_tokens = {self.answer_tokens} leaves no room for a prompt in a cache_length of "
                f"{self.cache_length[-1]}. Lower answer_tokens, or raise cache_length"
            )
        return self


def shipped_profiles() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "buckets" if (package / "buckets").is_dir() else package.parent / "buckets"  # wheel or clone
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_profile(name_or_path: PathLike | Profile) -> Profile:
    if isinstance(name_or_path, Profile):
        return name_or_path
    shipped = shipped_profiles()
    path = shipped.get(str(name_or_path), Path(name_or_path).expanduser())
    if not path.is_file():
        raise ProfileError(
            f"{str(name_or_path)!r} is neither a profile's name nor a file: {suggestion(path.name, list(shipped))}"
        )
    try:
        if path.stat().st_size > MAX_PROFILE_BYTES:
            raise ProfileError(f"{path} is over {MAX_PROFILE_BYTES // 1024} KiB, so it is not a bucket profile")
        data = tomllib.loads(decode_text(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as cause:
        raise ProfileError(f"cannot read the profile {path} as TOML: {cause}") from None
    return validated(Profile, data, ProfileError, f"profile {path}")


def profile_text(profile: Profile) -> str:
    """As TOML, which spells these values as JSON does."""
    values = profile.model_dump(exclude_defaults=True)
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
