"""Builds the official prompt around an image and some text, scaling the image to leave room for the answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from la_neuron.core.errors import PromptError
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import MERGE, PATCHES_PER_TOKEN, ModelImage, fitted_patches
from la_neuron.core.queries.wording import IMAGE_PLACE, SYSTEM_PROMPT, Special, Wording, refuse_unreadable
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.tokenizer import Tokenizer

TEXT_ALLOWANCE = 128  # tokens kept for text where the KV cache is what limits the image: the template and ten labels
_TURN, _TURN_END = Special("<|im_start|>"), Special("<|im_end|>")
_OPENING: Wording = [_TURN, f"system\n{SYSTEM_PROMPT}\n", _TURN_END, "\n", _TURN, "user\n"]
_CLOSING: Wording = [_TURN_END, "\n", _TURN, "assistant\n"]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    images: list[tuple[int, ModelImage]]  # each with the position of its first token

    @property
    def images_end(self) -> int:
        start, image = self.images[-1]
        return start + image.tokens

    @cached_property
    def identity(self) -> np.ndarray:
        """The ids, with each image's hash in place of its tokens: equal prefixes have equal keys and values."""
        identity = np.array(self.token_ids, np.int64)
        for start, image in self.images:
            identity[start : start + image.tokens] = -1 - (int.from_bytes(image.key[:8], "big") >> 1)
        return identity


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the prefix that two prompts' identities share."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _in_template(picture: Picture, wording: Wording) -> Wording:
    at = wording.index(IMAGE_PLACE) if IMAGE_PLACE in wording else 0
    before, after = wording[:at], wording[at + (IMAGE_PLACE in wording) :]
    if IMAGE_PLACE in after or any(isinstance(part, Picture) for part in before):  # the first image is the one searched
        raise PromptError(f"{IMAGE_PLACE.spelling} may only come before a visual prompt's examples. Move or omit it")
    return [*_OPENING, *before, picture, *after, *_CLOSING]


class PromptBuilder:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, max_patches: int, max_tokens: int) -> None:
        """`max_tokens` is what the cache holds, less the room kept for the answer."""
        self._config = config
        self._tokenizer = tokenizer
        self._max_patches = max_patches
        self._max_tokens = max_tokens

    def text_tokens(self, picture: Picture, wording: Wording) -> int:
        return sum(isinstance(piece, int) for piece in self._tokenized(_in_template(picture, wording)))

    def unscaled_side(self, text_tokens: int) -> int:
        """Of the largest square that the model sees at full resolution, beside that much text."""
        patching = self._config.patching
        tokens = min(min(self._max_patches, patching.limit) // PATCHES_PER_TOKEN, self._max_tokens - text_tokens)
        return math.isqrt(max(1, tokens)) * MERGE * patching.side

    def build(self, picture: Picture, wording: Wording, exact: bool = True, reserved: int = 0) -> Prompt:
        """Room is kept for at least `reserved` tokens of text, so that prompts of unequal length get one image."""
        pieces = self._tokenized(_in_template(picture, wording))
        pictures = [piece for piece in pieces if isinstance(piece, Picture)]
        text_tokens = max(len(pieces) - len(pictures), reserved)
        room = self._max_tokens - text_tokens
        if room < len(pictures):
            raise PromptError(
                f"the prompt is too long: its text takes {text_tokens} tokens, and the KV cache leaves "
                f"{self._max_tokens} for text and image together. Shorten it, or compile with a longer cache_length"
            )
        patching = self._config.patching
        if sum(fitted_patches(each.size, patching, self._max_patches) for each in pictures) > PATCHES_PER_TOKEN * room:
            # A size that followed the text's length would make each prompt on this image miss both caches.
            room = min(room, max(self._max_tokens - TEXT_ALLOWANCE, self._max_tokens // 2, len(pictures)))
        fitted = {}
        for index, each in reversed(list(enumerate(pictures))):  # examples take a share at most; the image, the rest
            limit = min(self._max_patches, PATCHES_PER_TOKEN * (room // (index + 1)))
            fitted[index] = each.for_model(patching, limit, exact)
            room -= fitted[index].tokens
        prompt = Prompt([], [])
        for piece in pieces:
            if isinstance(piece, Picture):
                image = fitted[len(prompt.images)]
                prompt.images.append((len(prompt.token_ids), image))
                prompt.token_ids.extend([self._config.image_token_index] * image.tokens)
            else:
                prompt.token_ids.append(piece)
        return prompt

    def _tokenized(self, wording: Wording) -> list[int | Picture]:
        framed: Wording = []
        pictures = 0
        for part in wording:
            if isinstance(part, Picture):
                pictures += 1
                framed += [f"<image {pictures}>", Special("<img>"), part, Special("</img>")]
            else:
                framed.append(part)
        pieces: list[int | Picture] = []
        for is_text, parts in groupby(framed, lambda part: isinstance(part, str)):
            if is_text:  # neighbours are joined, as tokens can span the join
                text = "".join(map(str, parts))
                refuse_unreadable(text)
                pieces += self._tokenizer.encode(text)
            else:
                pieces += [self._special_or_picture(part) for part in parts]
        return pieces

    def _special_or_picture(self, part: object) -> int | Picture:
        if isinstance(part, Picture):
            return part
        assert isinstance(part, Special)
        return self._tokenizer.special(part.spelling)
