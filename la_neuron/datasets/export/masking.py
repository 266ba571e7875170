"""Gives an export's objects their masks, and tightens their boxes. What a person drew stays as it is."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby

from la_neuron.core.errors import ImageError
from la_neuron.core.progress import is_interactive, progress_bar
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.masks import Corners, Mask
from la_neuron.core.results.segmenting import overlap, prompt_for, segment
from la_neuron.core.storage.locations import content_hash
from la_neuron.datasets.export.mask_cache import MaskCache
from la_neuron.datasets.formats.selection import ExportOptions, PointRule
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.dataset import MISSING
from la_neuron.datasets.saved.images import file_of, with_sources
from la_neuron.datasets.saved.items import ImageId, Item, image_id
from la_neuron.datasets.saved.result_file import Origin

TIGHTEN_IOU = 0.5  # a mask whose bounds overlap its box by less may be of a part, or of another object
FILLED = "boxes in which SAM found no object, so that the whole box is their mask"
UNMOVED = "boxes that are not tightened, as SAM's mask does not fit them"
NOT_KEPT = "which were not kept. Export without --masks and --tighten"


class Masking:
    def __init__(self, options: ExportOptions, account: Account, becomes_box: PointRule):
        self._options, self._account, self._becomes_box = options, account, becomes_box
        self._faults: Counter[str] = Counter()
        self._first: dict[str, str] = {}  # the image with each fault

    def applied(self, items: Iterable[Item]) -> Iterator[Item]:
        """A file's masks are all computed before its items go on, so that a video is decoded once for them."""
        model, account = self._options.mask_model, self._account
        with closing(MaskCache(model)) as cache, progress_bar(None, "Masks", is_interactive()) as bar:
            for _, group in groupby(items, lambda each: (each.origin.path, each.origin.sha256)):
                of_file, errors = list(group), list[ImageError]()
                sha256 = self._hash(of_file[0].origin) if any(each.found for each in of_file) else ""
                lacking = (each for each in of_file if self._look_up(each, sha256, cache)[1])
                for source in with_sources(lacking, self._options.images, errors.append):
                    item = source.item
                    try:
                        image = source.part.render()
                    except ImageError as error:
                        errors.append(error)
                        continue
                    image = image if image.size == item.size else image.resize(item.size)
                    for batch in segment(image, self._look_up(item, sha256, cache)[1], model):
                        cache.add(_image(item, sha256), batch)
                        bar.update(len(batch))
                for item in of_file:
                    masks, absent = self._look_up(item, sha256, cache)
                    if absent and item.origin.live_source:
                        account.leave_out(MISSING, f"masks need the frames of {item.origin.live_source}, {NOT_KEPT}")
                    elif absent:
                        account.leave_out(MISSING, f"the first: {errors[0]}" if errors else "")
                    else:
                        found = [(name, self._with_mask(item, name, each, masks)) for name, each in item.found]
                        yield replace(item, found=found)
        account.notes += [f"{why}: {count:,} (the first: {self._first[why]})" for why, count in self._faults.items()]

    def _hash(self, origin: Origin) -> str:
        """The oldest results have none, and their path may hold another image by now."""
        if origin.sha256 is None:
            with suppress(ImageError), file_of(origin, self._options.images) as (_, file):
                return content_hash(file)
        return origin.sha256 or ""

    def _look_up(self, item: Item, sha256: str, cache: MaskCache) -> tuple[dict[Corners, Mask], list[Corners]]:
        """The masks that it needs: those that the cache has, and the prompts of the others."""
        prompts = [prompt_for(each.coordinates, item.size) for name, each in item.found if self._asks(item, name, each)]
        masks = cache.get(_image(item, sha256), item.size, prompts)
        return masks, [each for each in prompts if each not in masks]

    def _asks(self, item: Item, name: str | None, each: Detection) -> bool:
        return each.mask is None and (self._options.masks or self._moves(item, name, each))

    def _moves(self, item: Item, name: str | None, each: Detection) -> bool:
        if each.is_point:
            return self._becomes_box(item, name, each)
        return self._options.tighten and not each.checked

    def _with_mask(self, item: Item, name: str | None, each: Detection, masks: dict[Corners, Mask]) -> Detection:
        if not self._asks(item, name, each):
            return each
        mask = masks[prompt := prompt_for(each.coordinates, item.size)]
        bounds = mask.bounds()
        if self._moves(item, name, each):
            if bounds and (each.is_point or overlap(mask, prompt) >= TIGHTEN_IOU):
                each = replace(each, coordinates=tuple(map(float, bounds)))
            elif not each.is_point:
                self._count(UNMOVED, item)
        if self._options.masks and not bounds and not each.is_point:
            mask = Mask.from_box(prompt, item.size)
            self._count(FILLED, item)
        return replace(each, mask=mask) if self._options.masks else each

    def _count(self, fault: str, item: Item) -> None:
        self._faults[fault] += 1
        self._first.setdefault(fault, item.origin.title)


def _image(item: Item, sha256: str) -> ImageId:
    """After damage, a frame's number depends on where the reading began, and its time does not."""
    return sha256, f"{image_id(item.origin)[1]} at {item.origin.seconds}"
