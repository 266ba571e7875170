"""Every setting of a call, and every option of a detector or a server. The flags are made from these fields."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from la_neuron.core.errors import SettingsError
from la_neuron.core.ranges import as_seconds, page_spans, spelt_pages
from la_neuron.core.validation import Schema, validated

COLDEST = 1e-6  # any colder temperature would overflow float32, and draws the best token just as surely
SMALLEST_TILE = 28  # one image token
DEFAULT_DPI = 150
RANGE_FIELDS = ("pages", "start", "end", "fps")  # those of `Paging` that a resumed run may widen

MIB = 2**20
AUTO = "auto"  # the device
FEATURE_CACHE_BYTES = 256 * MIB
VARIABLE_PREFIX = "LA_NEURON_"
SAGEMAKER_MODEL = "/opt/ml/model"
# Unless told otherwise, a batch job waits 600 s and an asynchronous call 900. In both, SageMaker holds the queue and
# limits what it sends at once, and a 429 would only fail the request.
BATCH_OPTIONS = {"deadline": 570, "max_prompts": 10**6}
ASYNCHRONOUS_OPTIONS = BATCH_OPTIONS | {"deadline": 870}

Seconds = Annotated[float, Field(gt=0)]
Time = Annotated[float, Field(ge=0), BeforeValidator(as_seconds)]
Count = Annotated[int, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]


def _region(given: Any) -> tuple[int, int, int, int]:
    """Rounded outwards, so that a detection's own coordinates can be given."""
    try:
        x1, y1, x2, y2 = map(float, re.findall(r"[^\s,()\[\]]+", given) if isinstance(given, str) else given)
        region = math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"give four numbers, x1, y1, x2, y2 in pixels, not {given!r:.60}") from None
    if x2 <= x1 or y2 <= y1:
        raise ValueError("x2 and y2 should be past x1 and y1. Give two corners, and not a width and a height")
    if min(x2, y2) > 0 and max(x2, y2) <= 1:
        raise ValueError("give it in pixels, and not as shares of the image")
    return region


class DecodeSettings(Schema):
    """How one answer is decoded. The defaults are the official model's."""

    generation_mode: Literal["hybrid", "fast", "slow"] = Field(
        default="hybrid",
        description="fast (a box a step), slow (a token a step) or hybrid (fast unless unsure); text tasks use slow",
    )
    temperature: float = Field(default=0.7, ge=0, le=100, description="sampling temperature; 0 takes the best token")
    top_p: Annotated[Share | None, AfterValidator(lambda p: None if p == 1 else p)] = Field(
        default=0.9, description="nucleus sampling; 1 turns it off"
    )
    top_k: Annotated[Annotated[int, Field(ge=0)] | None, AfterValidator(lambda k: k or None)] = Field(
        default=None, description="sample among this many best tokens; 0 turns it off"
    )
    repetition_penalty: float = Field(
        default=1.1, ge=0.01, le=100, description="penalty on tokens seen before; 1 is none"
    )
    max_new_tokens: Count = Field(default=2048, description="the most tokens in each prompt's answer")
    seed: int = Field(
        default=0,
        ge=-(2**64),
        le=2**64,
        description="the sampling seed; the same call with the same seed gives the same answer",
    )
    guards: bool = Field(
        default=True,
        description="stop an answer that begins to loop; without this, the tokens are exactly the official code's",
    )
    speculate: bool = Field(
        default=True, description="speculative decoding, which gives the same tokens in fewer passes"
    )
    accept_above: Probability | None = Field(
        default=None,
        description="accept a draft token unverified if its probability is at least this; it can change the answer",
    )
    alternatives: Annotated[int, Field(ge=0, le=20)] | None = Field(
        default=None, description="record each token's probability, and this many of the next most likely tokens"
    )

    @property
    def sampling_temperature(self) -> float:
        """What logits are divided by. At temperature 0 they stay as they are, and the best token is picked."""
        return max(self.temperature, COLDEST) if self.temperature else 1.0


class FilterSettings(Schema):
    """Which detections are kept, by a call or by an export."""

    min_confidence: Probability = Field(default=0.0, description="drop detections with a lower confidence")
    dedupe_iou: Share | None = Field(default=None, description="IoU threshold for per-class NMS")
    drop_whole_image: bool = Field(default=False, description="drop boxes that cover nearly the whole image")


class Settings(FilterSettings, DecodeSettings):
    deadline: Seconds | None = Field(
        default=None, description="stop after this many seconds, and return the boxes found so far"
    )
    # The real model breaks down at about 18.
    labels_per_prompt: Count = Field(default=10, description="more labels than this are split over several prompts")
    ask_again: bool = Field(default=True, description="ask again for labels that an answer never reached")
    region: Annotated[tuple[int, int, int, int], BeforeValidator(_region)] | None = Field(
        default=None, description="search only this window, x1, y1, x2, y2; boxes are still in the whole image's pixels"
    )
    tile: Annotated[int, Field(ge=SMALLEST_TILE)] | None = Field(
        default=None, description="also search overlapping tiles of this many pixels a side"
    )
    tile_overlap: float = Field(
        default=0.25, ge=0, le=0.75, description="the fraction of a tile that overlaps its neighbour"
    )
    refine: bool = Field(default=False, description="for ground_gui and point: ask again on a full-resolution crop")


class Paging(Schema):
    dpi: float = Field(
        default=DEFAULT_DPI, ge=1, le=2400, description="the resolution at which a PDF's pages are rendered"
    )
    stride: Count = Field(default=1, description="take every Nth frame of a video")
    pages: Annotated[str | None, BeforeValidator(spelt_pages)] = Field(
        default=None, description="take only these pages of a PDF or a TIFF, such as 1-3,7,10-"
    )
    start: Annotated[Time | None, AfterValidator(lambda seconds: seconds or None)] = Field(
        default=None, description="take a video's frames from this time on, in seconds or as 1:30 or 0:01:30.5"
    )
    end: Time | None = Field(default=None, description="take only the frames before this time; stop a stream then")
    fps: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="take this many frames for each second of a video, or all if it has fewer"
    )

    @model_validator(mode="after")
    def _check(self) -> "Paging":
        if self.fps and self.stride > 1:
            raise ValueError("give fps or stride, not both")
        if self.end is not None and self.end <= (self.start or 0):
            raise ValueError(f"end ({self.end:g} s) should be later than start ({self.start or 0:g} s)")
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Any) -> dict[str, Any]:
        """Version 0.2 refuses keys that it does not know, and saved plans hold a hash of these."""
        return {name: value for name, value in dump(self).items() if value is not None}

    def range_in_words(self, *names: str) -> str:
        """As flags. Empty if the files are taken whole."""
        values = {name: value for name in names or RANGE_FIELDS if (value := getattr(self, name))}
        return " ".join(f"--{name} {str(value).removesuffix('.0')}" for name, value in values.items())

    def covers(self, other: "Paging") -> bool:
        """Whether its range has every page and frame of the other's."""
        own = page_spans(self.pages)
        return (
            all(any(a <= first and last <= b for a, b in own) for first, last in page_spans(other.pages))
            and (self.start or 0) <= (other.start or 0)
            and (self.end or math.inf) >= (other.end or math.inf)
            and (not self.fps or (bool(other.fps) and Fraction(str(self.fps)) % Fraction(str(other.fps)) == 0))
        )


class EngineOptions(Schema):
    slots: Count | None = Field(
        default=None,
        description="how many requests run at once (default: an artifact's slots, 8 on a CPU, what fits on a GPU)",
    )
    prompt_budget: Count = Field(
        default=2048, description="prefill tokens between two decode steps of the running requests"
    )
    draft_rows: Annotated[int, Field(ge=0)] | None = Field(
        default=None,
        description="the tokens of a pass that each request may fill with drafts (default: as many as save time)",
    )
    feature_cache_bytes: int = Field(
        default=FEATURE_CACHE_BYTES, ge=0, description="the size of the cache of the vision encoder's outputs"
    )


def checked_api_key(key: str) -> str:
    """A secret's file ends in a newline, which is no part of the key. The message must never quote it."""
    if not re.fullmatch(r"[!-~]+", key.strip()):
        raise SettingsError("an API key is visible ASCII with no spaces, and is not empty. For no key, leave it unset")
    return key.strip()


def _checked_origins(listed: str) -> str:
    """Browsers send an origin in one spelling, so any other would silently match nothing."""
    origins = listed.lower().replace(",", " ").split()
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#]+", origin):
            raise ValueError(f"give * or origins with no path, such as https://example.com:8443, not {origin!r:.80}")
    return ",".join(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins)


class ServerOptions(Schema):
    """Each is a flag, and the variable LA_NEURON_<NAME>, as SageMaker passes no flags."""

    host: str = Field(default="127.0.0.1", description="the address to listen on; in the container it is 0.0.0.0")
    port: int = Field(default=8080, ge=0, le=65535, description="the port to listen on; 0 takes any free one")
    api_key: Annotated[str, AfterValidator(checked_api_key)] | None = Field(
        default=None,
        repr=False,
        description="require this bearer token. Prefer its environment variable, as other users can see a flag",
    )
    replicas: Count | None = Field(
        default=None,
        description="how many processes run a copy of the model (default: what the NeuronCores hold, one a GPU, or 1)",
    )
    deadline: Seconds = Field(
        default=50, description="stop a request after this many seconds, and reply with the boxes found so far"
    )
    stream_deadline: Seconds = Field(default=450, description="the deadline of a streamed request")
    stall_seconds: Seconds | None = Field(
        default=None,
        description="restart a replica whose forward pass takes longer than this (default 60 on Neuron, otherwise 900)",
    )
    max_body_mib: Count = Field(default=100, description="the size of the largest request, in MiB")
    max_decoded_mib: Count = Field(
        default=2048, description="the memory for each replica's request bodies and decoded images, in MiB"
    )
    max_prompts: Count | None = Field(
        default=None,
        description="running and queued prompts for each replica, past which it answers 429 (default 16 a slot)",
    )
    default_query: str = Field(
        default="", description="what to find in a raw image that comes with no query, such as labels=cat,dog"
    )
    cors_origins: Annotated[str, AfterValidator(_checked_origins)] = Field(
        default="", description="let pages of these origins call the server (CORS): separated by commas, or * for any"
    )


def read_options(given: Mapping[str, Any], environment: Mapping[str, str], in_container: bool) -> ServerOptions:
    """A flag wins over its variable, and that over what SageMaker's own variables imply."""
    implied: dict[str, Any] = {"host": "0.0.0.0"} if in_container else {}
    if port := environment.get("SAGEMAKER_BIND_TO_PORT"):
        implied["port"] = port
    if environment.get("SAGEMAKER_BATCH") == "true":
        implied |= BATCH_OPTIONS
    names = ServerOptions.model_fields
    found = {name: environment.get(VARIABLE_PREFIX + name.upper()) for name in names}
    # An empty variable counts as unset, but for the key: there it is a secret that failed to arrive.
    variables = {name: value for name, value in found.items() if value or (name, value) == ("api_key", "")}
    flags = {name: given[name] for name in names if given.get(name) is not None}
    return validated(ServerOptions, implied | variables | flags, SettingsError, "server options")
