"""A prompt before it is tokenized: text, special tokens and images. Users' text stays text."""

import re
from dataclasses import dataclass

from la_neuron.core.errors import PromptError
from la_neuron.core.images.picture import Picture

MAX_PROMPT_CHARACTERS = 200_000  # far more than any cache holds; longer text is refused unread
MARKUP_SPELLING = re.compile(r"(</c>|</?box>|</?ref>|<(?:0|[1-9][0-9]{0,2}|1000)>)")


@dataclass(frozen=True)
class Special:
    """A special token. The same spelling inside a `str` stays text."""

    spelling: str


Wording = list[str | Special | Picture]
SYSTEM_PROMPT = "You are a helpful assistant."  # the official template's, which every prompt begins with
LABEL_SEPARATOR = Special("</c>")
IMAGE_PLACE = Special("<image-1>")  # no token: the image stands here. With none, the image comes first
_MEDIA_MARKER = re.compile(r"<(?:image|video)-\d+>")  # as the official processor finds them


def raw_wording(prompt: str) -> Wording:
    """A prompt written out in full may use `</c>` and the markup of answers, but no chat or image tokens."""
    refuse_unreadable(prompt)
    return [Special(part) if index % 2 else part for index, part in enumerate(MARKUP_SPELLING.split(prompt))]


def own_wording(prompt: str) -> Wording:
    """A prompt that is all the caller's own, and not made from labels, may also say where the image stands."""
    refuse_unreadable(prompt)
    before, marker, after = prompt.partition(IMAGE_PLACE.spelling)
    if other := _MEDIA_MARKER.search(before) or _MEDIA_MARKER.search(after):
        raise PromptError(
            f"the prompt has no image to put at {other[0]:.40}. It may say {IMAGE_PLACE.spelling} once, "
            "where its image should stand"
        )
    return [*raw_wording(before), IMAGE_PLACE, *raw_wording(after)] if marker else raw_wording(prompt)


def refuse_unreadable(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise PromptError(f"the prompt is too long for any KV cache: {len(text):,} characters. Shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PromptError("the prompt holds bytes that are not text. Give it as UTF-8") from None


def written(wording: Wording) -> str:
    """Its text, without its example images."""
    return "".join(
        part.spelling if isinstance(part, Special) else part for part in wording if not isinstance(part, Picture)
    )
