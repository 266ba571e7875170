"""Tells which of a run's images each labelled image is. docs/reference/scoring-and-review.md states the rule."""

import hashlib
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote
from zipfile import BadZipFile

from la_neuron.core.errors import InputError
from la_neuron.core.storage.files import sha256_of_stream
from la_neuron.core.storage.locations import part_suffix
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.truth import TrueImage, TruthSet
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES

EXPORTED = re.compile(r".*-([0-9a-f]{12}(?:-page\d+|-frame\d+)?)(?![^\W_])[^/]*", re.DOTALL)
SPLIT = re.compile(r"(train|val|test)(ing|id|idation)?\d*", re.IGNORECASE)
FOLDERS_OF_A_KIND = ("images", "jpegimages", "labels", "annotations")  # they do not say which set a file is of
MOST_FOLDERS = 16
FAR_OUTSIDE = 1.2  # times a side. A box may jut out of its image a little


class Renaming(NamedTuple):
    pattern: str  # of the stem that the tool gives a file
    lost: str = "(?!)"  # the characters that it drops or replaces
    form: Literal["NFC", "NFD"] = "NFC"  # under NFD, a letter outlives its accent


_UPLOAD = r"(?!(?:19|20)\d\d[01]\d[0-3]\d|000\d{5})[0-9a-f]{8}(?:-|__)"  # Label Studio's, and no date or counter
_ROBOFLOW = r"(?P<stem>.*?)(?:_(?P<suffix>[a-zA-Z]{3,4}))?\.rf\.[0-9a-zA-Z]{20,}"
RENAMINGS = (
    Renaming("(?P<stem>.*)"),
    *(Renaming(f"{_UPLOAD * times}(?P<stem>.*)", r"[\W_]+", "NFD") for times in (1, 2)),  # uploaded, then exported
    *(Renaming(start + _ROBOFLOW, "[^0-9A-Za-z]+", "NFC") for start in ("", _UPLOAD)),
    Renaming(_ROBOFLOW, "[^0-9A-Za-z]+", "NFD"),
)


class ImageRef(NamedTuple):
    path: str
    sha256: str | None = None
    part: str = ""  # see `part_suffix`

    @classmethod
    def of(cls, origin: Origin) -> "ImageRef":
        return cls(origin.path, origin.sha256, part_suffix(origin.place))

    @property
    def identity(self) -> tuple[str, str]:
        """Copies of a file share it."""
        return self.sha256 or self.path, self.part


def exported_stem(ref: ImageRef) -> str:
    """What an export calls an image: a readable start, and a hash that finds the file again under any name."""
    start = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in Path(ref.path).stem)[:40]
    return f"{start}-{_exported_end(ref)}"


def _exported_end(ref: ImageRef, hashed: str | None = None) -> str:
    digest = ref.sha256 if hashed is None else None
    digest = digest or hashlib.sha256((hashed or ref.path).encode(errors="backslashreplace")).hexdigest()
    return digest[:12] + ref.part.replace(".", "-")


def _earlier_ends(ref: ImageRef) -> Iterator[str]:
    """Earlier releases hashed the path below the run's root, and for a review the file's hash with it."""
    steps = ref.path.split("/")
    for start, sha256 in product(range(len(steps)), {"", ref.sha256 or ""}):
        yield _exported_end(ref, "/".join(steps[start:]) + sha256)


def pair(
    truth: TruthSet, refs: list[ImageRef], kind: str, sizes: Mapping[ImageRef, tuple[int, int]] | None = None
) -> dict[ImageRef, TrueImage]:
    """In the truth's order. `kind` is what messages call the refs. It adds to the truth's notes."""
    pairing = _Pairing(truth.images, refs)
    pairing.match_contents()
    proven = set(pairing.paired)
    pairing.match_names()
    named = {at: ref for at, ref in pairing.paired.items() if at not in proven}
    folders_agree = any(_folders(_path_of(truth.images[at]))[:1] == _folders(ref.path)[:1] for at, ref in named.items())
    kept: dict[Hashable, tuple[ImageRef, TrueImage]] = {}
    elsewhere = ""
    for at, image in enumerate(truth.images):
        ref = pairing.paired.get(at)
        size = sizes[ref] if sizes and ref else None
        is_turned = size is not None and image.size == size[::-1] != size
        is_elsewhere = ref and at in named and _folders(image.name)[:1] not in ((), _folders(ref.path)[:1])
        if ref is None:
            reason = pairing.why_unpaired(at, kind)
        elif at in named and _is_in_another_split(image, ref):
            reason = f"are in another split than the {kind} that have the same names"
        elif is_elsewhere and folders_agree:
            reason = f"are in another folder than the {kind} that have the same names"
        elif at in named and _is_another_file(image, ref, pairing.hashes.get(at), size):
            reason = f"have the names of {kind}, but are other files or have changed since they were exported"
        elif is_turned and not image.is_upright:
            reason = "were labelled without their EXIF rotation"
        else:
            if ref.identity in kept:
                truth.left_out["are labelled again further on"].append(kept.pop(ref.identity)[1].name)
            kept[ref.identity] = ref, replace(image, size=size) if is_turned else image
            if is_elsewhere and image.name.lower().endswith(MEDIA_SUFFIXES):
                elsewhere = elsewhere or f"{image.name!r:.200} is taken for {ref.path!r:.200}"
            continue
        truth.left_out[reason].append(image.name)
    if (notes := truth.note_left_out()) and not kept:
        raise InputError(f"{'. '.join(notes)}, and no image is left")
    if elsewhere:
        truth.notes.append(f"{truth.name} has its images in other folders, so they are found by name: {elsewhere}")
    pairs = dict(kept.values())
    if sizes:
        _check_units(truth, [(image, sizes[ref]) for ref, image in pairs.items()])
    return pairs


def _is_another_file(image: TrueImage, ref: ImageRef, sha256: str | None, size: tuple[int, int] | None) -> bool:
    """Than the one that its name fits. Other bytes are no sign of that in a copy that was converted or resized."""
    if image.content:
        return ref.sha256 is not None and not EXPORTED.fullmatch(ref.path)  # a run on our export's own images
    is_copy = (size and image.size not in (None, size)) or not image.file or image.file.name != Path(ref.path).name
    return not is_copy and None not in (sha256, ref.sha256) and sha256 != ref.sha256


def _is_in_another_split(image: TrueImage, ref: ImageRef) -> bool:
    """Whether the first folders that differ are two splits. Other folders may have been renamed."""
    folders = zip(_folders(_path_of(image)), _folders(ref.path), strict=False)
    differing = next((both for both in folders if len({*both}) > 1), ())
    return len(differing) == 2 and all(map(SPLIT.fullmatch, differing))


def _check_units(truth: TruthSet, sized: list[tuple[TrueImage, tuple[int, int]]]) -> None:
    advice = "COCO's bbox is x, y, width, height in pixels, and Label Studio's numbers are percentages"
    if resized := [image.name for image, size in sized if image.size not in (None, size)]:
        message = f"{len(resized):,} images have another size in {truth.name}, such as {resized[0]!r:.100}"
        truth.notes.append(f"{message}. Their boxes are scaled to fit")
    if {max(box.place) <= 1 for image, size in sized for box in image.boxes_on(size)} == {True}:
        raise InputError(f"every box of {truth.name} lies in one pixel, so its units must be wrong. {advice}")
    for image, size in sized:
        if any(at > FAR_OUTSIDE * size[axis] for box in image.boxes_on(size) for axis, at in enumerate(box.place[-2:])):
            message = f"{truth.name} has boxes that reach far outside their image, such as in {image.name!r:.100}"
            truth.notes.append(f"{message}. Check its units: {advice}")
            break


class _Pairing:
    """Labelled images are known here by their index."""

    def __init__(self, images: list[TrueImage], refs: list[ImageRef]) -> None:
        self.paired: dict[int, ImageRef] = {}
        self.hashes: dict[int, str] = {}  # of the images' own files, where they were needed
        self._images, self._refs = images, refs
        self._paths = [_path_of(each) for each in images]
        self._unclear: dict[int, list[ImageRef]] = {}  # with what each could be
        self._taken: set[ImageRef] = set()

    def why_unpaired(self, at: int, kind: str) -> str:
        if at in self._unclear:
            example = listed(ref.path for ref in next(iter(self._unclear.values()))[:2])
            return f"share a name with others, and no folder tells their {kind} apart ({example})"
        if self._images[at].content or EXPORTED.fullmatch(self._paths[at]):
            return f"have no {kind}, or have changed since their export"
        is_frame = re.search(r"(frame|page)\D?\d+[^/]*$", self._paths[at])
        return f"have no {kind}" + " (name frames and pages like clip.mp4.frame000030, a.pdf.page0002)" * bool(is_frame)

    def match_contents(self) -> None:
        """By the hash that our export recorded or put in the name, and then by the image's own bytes."""
        by_content = {ref.identity: ref for ref in reversed(self._refs)}
        by_end = {_exported_end(ref): ref for ref in by_content.values()}
        has_hashes = any(ref.sha256 for ref in self._refs)
        earlier: dict[str, list[int]] = defaultdict(list)
        for at, image in enumerate(self._images):
            end = found[1] if (found := EXPORTED.fullmatch(self._paths[at])) else ""
            ref = by_content.get(image.content or ("", "")) or by_end.get(end)
            if ref is None and image.file and has_hashes:
                self.hashes[at] = _sha256(image)
                ref = by_content.get((self.hashes[at], ""))
            if ref:
                self.paired[at] = ref
            elif end:
                earlier[end].append(at)
        fitting: dict[str, list[ImageRef]] = defaultdict(list)
        for ref in self._refs if earlier else []:
            for end in earlier.keys() & _earlier_ends(ref):
                fitting[end].append(ref)
        self._taken = set(self.paired.values())
        for end, refs in sorted(fitting.items(), key=lambda each: len(each[1])):  # the clear ones clear the others
            refs = [ref for ref in refs if ref not in self._taken] or refs
            for at in earlier[end]:
                content = self._images[at].content
                self._settle([at], [ref for ref in refs if not (content and ref.sha256) or content == ref.identity])

    def match_names(self) -> None:
        """Namesakes are told apart by as many of their folders as agree, and then by their suffix."""
        for renaming in RENAMINGS:
            names = {
                at: name for at in self._open(range(len(self._paths))) if (name := _name(self._paths[at], renaming))
            }
            originals = {ref: _name(ref.path + ref.part, renaming, is_renamed=False) for ref in self._refs if names}
            groups = partial(self._groups, names, originals)
            for images, refs in groups(names, originals, lambda name: name.stem):
                steps = product(range(MOST_FOLDERS, -1, -1), (True, False)) if len(images + refs) > 2 else [(0, False)]
                for depth, by_suffix in steps:
                    for group in groups(images, refs, partial(_Name.key, depth=depth, by_suffix=by_suffix)):
                        self._settle(*group)

    def _open(self, images: Iterable[int]) -> list[int]:
        return [at for at in images if at not in self.paired and at not in self._unclear]

    def _groups(
        self,
        names: Mapping[int, Any],
        originals: Mapping[ImageRef, Any],
        images: Iterable[int],
        refs: Iterable[ImageRef],
        key: Callable[["_Name"], Hashable],
    ) -> list[tuple[list[Any], list[Any]]]:
        """Of the images and refs that are still free, those that share a key."""
        groups: dict[Hashable, tuple[list[int], list[ImageRef]]] = defaultdict(lambda: ([], []))
        for at in self._open(images):
            groups[key(names[at])][0].append(at)
        for ref in refs if groups else []:
            if ref not in self._taken and key(originals[ref]) in groups:
                groups[key(originals[ref])][1].append(ref)
        return [group for group in groups.values() if group[1]]

    def _settle(self, images: list[int], refs: list[ImageRef]) -> None:
        if len(images) == len({ref.identity for ref in refs}) == 1:
            self.paired[images[0]] = refs[0]
            self._taken.add(refs[0])
        elif refs:
            self._unclear |= dict.fromkeys(images, refs)


class _Name(NamedTuple):
    stem: str
    suffix: str
    folders: tuple[str, ...]

    def key(self, depth: int, by_suffix: bool) -> Hashable:
        return self.folders[:depth], by_suffix and self.suffix


def _name(path: str, renaming: Renaming, is_renamed: bool = True) -> _Name | None:
    """What is left of a file's name after that renaming. None if it is said to be renamed, and shows no sign of it."""
    stem, suffix = re.findall(r"(?s)^(.+?)(?:\.([a-zA-Z]\w{1,4}))?$|$", path.rpartition("/")[2])[0]
    if is_renamed:
        if not (found := re.fullmatch(renaming.pattern, stem, re.DOTALL)):
            return None
        stem, suffix = found["stem"], found.groupdict().get("suffix") or suffix
        stem = stem if renaming is RENAMINGS[0] else unquote(stem)
    spaced = re.sub(renaming.lost, "\0", unicodedata.normalize(renaming.form, stem))
    stem = re.sub(r"(?<!\d)\0|\0(?!\d)", "", spaced)  # 1-11 is not 11-1
    return _Name(stem, suffix.lower(), _folders(path))


def _folders(path: str) -> tuple[str, ...]:
    return _telling_folders(_plain(path).rpartition("/")[0])


@lru_cache(maxsize=1024)
def _telling_folders(folder: str) -> tuple[str, ...]:
    """The nearest first, and a split under its short name."""
    names = (each for each in folder.split("/")[::-1] if each.lower() not in ("", ".", "..", *FOLDERS_OF_A_KIND))
    return tuple(found[1].lower() if (found := SPLIT.fullmatch(each)) else each for each in names)


def _path_of(image: TrueImage) -> str:
    path = _plain(image.name)
    return path if re.match(r"/|\w+:/", path) else f"{image.folder}/{path}"


def _plain(name: str) -> str:
    """Label Studio's exports keep the address that it served a local file at."""
    _, is_address, quoted = name.partition("?d=")
    return (unquote(quoted) if is_address else name).replace("\\", "/")


def _sha256(image: TrueImage) -> str:
    assert image.file
    try:
        with image.file.open("rb") as file:
            return sha256_of_stream(file)
    except (OSError, RuntimeError, BadZipFile, zlib.error) as cause:
        raise InputError(f"cannot read the labelled image {image.file}: {cause}") from None
