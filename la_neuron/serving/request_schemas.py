"""The keys that a request to `/invocations` may have."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, StrictStr

from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.settings import DEFAULT_DPI, Settings
from la_neuron.core.validation import Schema

MAX_QUERIES = 1000
MAX_EXAMPLES = 64


class QueryFields(Settings):
    """What to find, and any of the settings."""

    task: str | None = Field(
        default=None, description=f"One of {', '.join(TASKS)}. Left out, it follows from the other keys."
    )
    labels: Any = Field(
        default=None,
        description="For detect: a list, a comma-separated string, {class: phrases}, or a list of {id, name, phrases}.",
    )
    phrase: str | None = Field(
        default=None, description="For point and the ground tasks. Alone, it means ground_multi."
    )
    output_type: Literal["box", "point"] | None = Field(
        default=None, description="For ground_gui: answer with the element's box, or with a point on it."
    )
    prompt: str | None = Field(default=None, description="For predict: a prompt in your own words.")
    examples: Annotated[list[str], Field(max_length=MAX_EXAMPLES)] | None = Field(
        default=None, description="For visual_prompt: example images, in base64."
    )
    box: tuple[float, float, float, float] | None = Field(
        default=None, description="For visual_prompt: an example on the image itself, as x1, y1, x2, y2 in pixels."
    )


class RequestFields(QueryFields):
    """One query, or several under `queries`. Beside a raw image, these keys go in the query string."""

    queries: Annotated[list[QueryFields], Field(min_length=1, max_length=MAX_QUERIES)] | None = Field(
        default=None, description="Many queries about the one image. Each starts from the request's own settings."
    )
    dpi: float = Field(DEFAULT_DPI, ge=1, le=2400, description="How finely a PDF's pages are rendered.")
    stream: bool = Field(False, description="Answer in JSON Lines, each box as it is decoded.")
    id: StrictInt | Annotated[StrictStr, Field(max_length=1000)] | None = Field(
        default=None, description="Echoed in the reply."
    )


class Invocation(RequestFields):
    """An image and what to find in it."""

    image: str = Field(description="An image or a PDF, in base64 or as a data: URI. Never a path or a URL.")


class HuggingFaceParameters(Schema):
    candidate_labels: Any = Field(description="A list, or a comma-separated string.")
    threshold: float = Field(0, ge=0, le=1, description="Drop boxes that score less.")
    top_k: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="Keep only this many of the best boxes."
    )


class HuggingFaceInvocation(Schema):
    """Hugging Face's zero-shot-object-detection request, which is answered in that task's shape."""

    inputs: str = Field(description="The image, in base64.")
    parameters: HuggingFaceParameters = Field(description="What to find, and which boxes to keep.")
    options: Any = Field(default=None, description="Ignored. Some of Hugging Face's clients send it.")
