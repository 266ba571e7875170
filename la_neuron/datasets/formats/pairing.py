"""Tells which of a run's images each labelled image is. docs/reference/scoring-and-review.md states the rule."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import product
from typing import NamedTuple
from urllib.parse import unquote

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.storage.locations import part_suffix
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.truth import TrueImage, TruthSet
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import SavedRun, flat_stem
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES

MOST_FOLDERS = 16
EXPORTED = re.compile(r"(?:.*-)?([0-9a-f]{12}(-page\d+|-frame\d+)?)", re.DOTALL)
# What Label Studio puts before an uploaded file's name, and Roboflow after it.
DECORATIONS = re.compile(r"^[0-9a-f]{8}(-|__)|_[a-zA-Z]{3,4}\.rf\.[0-9a-zA-Z]{20,}$")
SPLIT = re.compile(r"(train|val|test)(ing|id|idation)?\d*", re.IGNORECASE)
FOLDERS_OF_A_KIND = ("images", "labels", "annotations")  # they do not say which set a file is of
FAR_OUTSIDE = 1.2  # times a side. A box may jut out of its image a little


class ImageRef(NamedTuple):
    path: str
    sha256: str | None = None
    part: str = ""  # see `part_suffix`

    @classmethod
    def of(cls, origin: Origin) -> "ImageRef":
        return cls(origin.path, origin.sha256, part_suffix(origin.place))


def pair_with_run(truth: TruthSet, run: SavedRun) -> dict[ImageRef, TrueImage]:
    sizes = {ImageRef.of(line.origin): line.result.image_size for line in run.lines() if line.result is not None}
    pairs = pair(truth, list(sizes), f"results in {run.name}")
    faults = {
        "were labelled without their EXIF rotation": [ref for ref, each in pairs.items() if each.is_turned(sizes[ref])],
        "have changed since they were exported": [ref for ref, each in pairs.items() if _has_changed(ref, each)],
    }
    for fault, refs in faults.items():
        names = [pairs.pop(ref).name for ref in refs if ref in pairs]
        _left_out(truth, names, fault, is_fatal=not pairs)
    if resized := [each.name for ref, each in pairs.items() if each.size not in (None, sizes[ref])]:
        message = f"{len(resized):,} images have another size in {truth.name}, such as {resized[0]!r:.100}"
        warnings.warn(f"{message}. Their boxes are scaled to fit", LaNeuronWarning, stacklevel=2)
    _check_units(truth, {image.name: _reach(image, sizes[ref]) for ref, image in pairs.items() if image.boxes})
    return pairs


def _reach(image: TrueImage, size: tuple[int, int]) -> tuple[float, float]:
    """How far its boxes go from the top left corner: in pixels, and as a share of the side."""
    places = [box.place for box in image.boxes_on(size)]
    right, bottom = max(place[-2] for place in places), max(place[-1] for place in places)
    return max(right, bottom), max(right / size[0], bottom / size[1])


def _check_units(truth: TruthSet, reaches: dict[str, tuple[float, float]]) -> None:
    advice = "COCO's bbox is x, y, width, height in pixels, and Label Studio's numbers are percentages"
    if reaches and all(pixels <= 1 for pixels, _ in reaches.values()):
        raise InputError(f"every box of {truth.name} lies in one pixel, so its units must be wrong. {advice}")
    if outside := [name for name, (_, share) in reaches.items() if share > FAR_OUTSIDE]:
        message = f"{truth.name} has boxes that reach far outside their image, such as in {outside[0]!r:.100}"
        warnings.warn(f"{message}. Check its units: {advice}", LaNeuronWarning, stacklevel=3)


def _has_changed(ref: ImageRef, image: TrueImage) -> bool:
    is_exported_copy = _exported_end(_stem(ref.path)) and _stem(ref.path) == _stem(_path_in(image.name))
    return image.content is not None and ref.sha256 not in (None, image.content[0]) and not is_exported_copy


def pair(truth: TruthSet, refs: list[ImageRef], kind: str) -> dict[ImageRef, TrueImage]:
    """In the truth's order. `kind` is what messages call the refs."""
    pairing = _Pairing(truth.images, refs)
    ends = [_exported_end(_plain_stem(name)) for name in pairing.names]
    if any(ends):
        depths = range(1, max((ref.path.count("/") for ref in refs), default=0) + 1)
        for depth, for_review in product(depths, (True, False)):
            pairing.match(ends.__getitem__, partial(_end_if_exported, depth=depth, for_review=for_review))
    pairing.match(lambda at: truth.images[at].content, lambda ref: (ref.sha256, ref.part))
    by_hash = set(pairing.paired)
    pairing.match_names(str, str)
    pairing.match_from_root()
    pairing.match_names(_stem, _stem)
    other_split = _check_folders(truth, {at: ref for at, ref in pairing.paired.items() if at not in by_hash})
    pairing.match_names(_plain_stem, _stem)
    pairing.match_names(lambda name: DECORATIONS.sub("", _plain_stem(name)), _stem)  # uploaded, and then exported

    pairs = {ref: truth.images[at] for at, ref in sorted(pairing.paired.items()) if at not in other_split}
    names_by_reason, clash = defaultdict(list), ""
    for at, name in enumerate(pairing.names):
        if at in other_split:
            names_by_reason[f"are in another split than the {kind} that have the same names"].append(name)
        elif at not in pairing.paired and at in pairing.unclear:
            clash = clash or listed(ref.path for ref in pairing.unclear[at][:2])
            names_by_reason[f"share a name with others, and no folder tells their {kind} apart ({clash})"].append(name)
        elif at not in pairing.paired:
            is_ours = ends[at] and "-" in _stem(name)
            names_by_reason[f"have no {kind}{', or have changed since their export' if is_ours else ''}"].append(name)
    for reason, names in names_by_reason.items():
        _left_out(truth, names, reason, is_fatal=not pairs)
    return pairs


def _check_folders(truth: TruthSet, by_name: dict[int, ImageRef]) -> set[int]:
    """The images whose file is in another split. Other folders may have been renamed, so they get only a warning."""

    def folders(path: str) -> list[str]:
        return [each for each in path.split("/")[-2::-1] if each.lower() not in ("", "..", *FOLDERS_OF_A_KIND)]

    other_split, elsewhere = set(), None
    for at, ref in by_name.items():
        name = _path_in(truth.images[at].name)
        differing = next((both for both in zip(folders(name), folders(ref.path), strict=False) if len({*both}) > 1), ())
        splits = [found[1].lower() for found in map(SPLIT.fullmatch, differing) if found]
        if len(set(splits)) == 2:
            other_split.add(at)
        elif differing and name.lower().endswith(MEDIA_SUFFIXES):
            elsewhere = elsewhere or f"{name!r:.200} is taken for {ref.path!r:.200}"
    if elsewhere:
        message = f"{truth.name} has its images in other folders, so they are found by name: {elsewhere}"
        warnings.warn(message, LaNeuronWarning, stacklevel=3)
    return other_split


def _left_out(truth: TruthSet, names: list[str], reason: str, is_fatal: bool) -> None:
    if names:
        message = f"{len(names):,} of the {len(truth.images):,} images in {truth.name} {reason}"
        if is_fatal:
            raise InputError(f"{message}, such as {names[0]!r:.100}, and no image is left")
        warnings.warn(f"{message}, such as {names[0]!r:.100}. They are left out", LaNeuronWarning, stacklevel=3)


class _Pairing:
    def __init__(self, images: list[TrueImage], refs: list[ImageRef]) -> None:
        self.names = [_path_in(each.name) for each in images]
        self.paired: dict[int, ImageRef] = {}  # by the labelled image's index
        self.unclear: dict[int, list[ImageRef]] = {}  # with what each could be
        self._refs = refs
        self._folders_agree = False

    def match(self, true_key: Callable[[int], Hashable], ref_key: Callable[[ImageRef], Hashable]) -> bool:
        """Pairs what alone has a key on either side, and says whether it paired any. The key None matches nothing."""
        if len(self.paired) == len(self.names):
            return False
        groups: dict[Hashable, tuple[list[int], list[ImageRef]]] = defaultdict(lambda: ([], []))
        for at in range(len(self.names)):
            groups[true_key(at)][0].append(at)
        groups.pop(None, None)
        for ref in self._refs if groups else []:
            if (key := ref_key(ref)) in groups:
                groups[key][1].append(ref)
        taken, before = set(self.paired.values()), len(self.paired)
        for images, refs in groups.values():
            if len(images) == len(refs) == 1 and images[0] not in self.paired and refs[0] not in taken:
                self.paired[images[0]] = refs[0]
            elif not taken.issuperset(refs):
                self.unclear |= dict.fromkeys(images, refs)
        return len(self.paired) > before

    def match_names(self, true_spelling: Callable[[str], str], spelling: Callable[[str], str]) -> None:
        """By the name and as many of its folders as agree. Once folders have agreed, they must for every image."""

        def tail(path: str, spell: Callable[[str], str]) -> tuple[str, ...] | None:
            *folders, name = path.rsplit("/", depth + 1)
            return (*folders[len(folders) - depth :], spell(name)) if len(folders) >= depth else None

        def true_key(at: int) -> Hashable:
            is_elsewhere = not depth and self._folders_agree and "/" in self.names[at]
            return None if is_elsewhere else tail(self.names[at], true_spelling)

        def ref_key(ref: ImageRef) -> Hashable:
            return None if ref.part and spelling is not str else tail(ref.path + ref.part, spelling)

        for depth in range(min(MOST_FOLDERS, max(name.count("/") for name in self.names)), -1, -1):
            self._folders_agree |= self.match(true_key, ref_key) and depth > 0

    def match_from_root(self) -> None:
        """Where `sub/1.png` has shown which folder the names start from, `1.png` is the one in that folder."""
        paths = ((ref.path, self.names[at]) for at, ref in self.paired.items())
        roots = {path.removesuffix(name) for path, name in paths if "/" in name and path.endswith(f"/{name}")}
        if len(roots) == 1:
            [root] = roots
            self.match(lambda at: root + self.names[at], lambda ref: ref.path + ref.part)


def _stem(name: str) -> str:
    name = name.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def _plain_stem(name: str) -> str:
    return DECORATIONS.sub("", _stem(name))


def _exported_end(stem: str) -> str | None:
    """Tools respell the readable start of our names, but not the hash and the part's number."""
    return found[1] if (found := EXPORTED.fullmatch(stem)) else None


def _end_if_exported(ref: ImageRef, depth: int, for_review: bool) -> str | None:
    """If an export's root was that many steps above the file."""
    name = "/".join(ref.path.split("/")[-depth:])
    return _exported_end(flat_stem(name, ref.part, ref.sha256 if for_review else None))


def _path_in(name: str) -> str:
    """Label Studio's exports keep the address that it served a local file at."""
    _, is_address, quoted = name.partition("?d=")
    return (unquote(quoted) if is_address else name).replace("\\", "/").removeprefix("./")
