"""A method for each task, on top of one `run`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import SettingsError
from la_neuron.core.images.picture import ImageLike, as_picture
from la_neuron.core.keywords import SettingsKeywords
from la_neuron.core.queries.labels import LabelsLike
from la_neuron.core.queries.tasks import example_from_box, with_output_type
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.element import MIN_CERTAINTY, Element, element_in
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.signatures import takes

OnDetection = Callable[[Detection], object]


class CallKeywords(SettingsKeywords, total=False):
    on_detection: OnDetection | None
    """gets each detection as it is decoded"""


class TaskMethods(ABC):
    @abstractmethod
    def run(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Unpack[CallKeywords]
    ) -> Result:
        """Any task, by name."""

    @takes(Settings)
    def detect(self, image: ImageLike, labels: LabelsLike, **settings: Unpack[CallKeywords]) -> Result:
        """Every instance of each label. `labels` is a list, a comma-separated string, a {class: phrase} or a Path."""
        return self.run(image, labels, "detect", **settings)

    @takes(Settings)
    def predict(self, image: ImageLike, prompt: str, **settings: Unpack[CallKeywords]) -> Result:
        """The answer to a prompt that you word yourself."""
        return self.run(image, prompt, "predict", **settings)

    @takes(Settings)
    def ground_single(self, image: ImageLike, phrase: str, **settings: Unpack[CallKeywords]) -> Result:
        """The one thing that a phrase describes."""
        return self.run(image, phrase, "ground_single", **settings)

    @takes(Settings)
    def ground_multi(self, image: ImageLike, phrase: str, **settings: Unpack[CallKeywords]) -> Result:
        """Everything that a phrase describes."""
        return self.run(image, phrase, "ground_multi", **settings)

    @takes(Settings)
    def ground_text(self, image: ImageLike, phrase: str, **settings: Unpack[CallKeywords]) -> Result:
        """Where this text is written."""
        return self.run(image, phrase, "ground_text", **settings)

    @takes(Settings)
    def detect_text(self, image: ImageLike, **settings: Unpack[CallKeywords]) -> Result:
        """All text: each box's label is what it says."""
        return self.run(image, None, "detect_text", **settings)

    @takes(Settings)
    def ground_gui(
        self, image: ImageLike, phrase: str, output_type: str = "box", **settings: Unpack[CallKeywords]
    ) -> Result:
        """The element of a screen that a phrase describes, as a `box` or a `point`."""
        return self.run(image, phrase, with_output_type("ground_gui", output_type), **settings)

    @takes(Settings)
    def find_element(
        self, screen: ImageLike, phrase: str, *, min_certainty: float = MIN_CERTAINTY, **settings: Unpack[CallKeywords]
    ) -> Element:
        """Where to click for a phrase, if exactly one element surely fits. It looks closer at a large screen."""
        if not (isinstance(min_certainty, int | float) and 0 <= min_certainty <= 1):
            raise SettingsError(f"min_certainty should be a number from 0 to 1, not {min_certainty!r:.40}")
        return element_in(self.run(screen, phrase, "find_element", **settings), min_certainty)

    @takes(Settings)
    def point(self, image: ImageLike, phrase: str, **settings: Unpack[CallKeywords]) -> Result:
        """A point on everything that a phrase describes."""
        return self.run(image, phrase, "point", **settings)

    @takes(Settings)
    def detect_visual_prompt(
        self,
        image: ImageLike,
        example: ImageLike | list[ImageLike] | None = None,
        box: Iterable[float] | None = None,
        **settings: Unpack[CallKeywords],
    ) -> Result:
        """Everything like an example image, or like what a box (in pixels) holds.

        The public weights are not trained for this; fine-tunes can be.
        """
        picture = as_picture(image)
        examples: list[Any] = list(example) if isinstance(example, list) else [] if example is None else [example]
        crops = [] if box is None else [example_from_box(picture, box)]
        return self.run(picture, crops + examples, "visual_prompt", **settings)
