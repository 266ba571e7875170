"""How one answer is decoded."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from la_neuron.validation import Schema

COLDEST = 1e-6  # any colder temperature would overflow float32, and draws the best token just as surely


class DecodeSettings(Schema):
    """The defaults are the official model's."""

    generation_mode: Literal["hybrid", "fast", "slow"] = "hybrid"
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.7
    top_p: Annotated[Annotated[float, Field(gt=0, le=1)] | None, AfterValidator(lambda p: None if p == 1 else p)] = 0.9
    top_k: Annotated[Annotated[int, Field(ge=0)] | None, AfterValidator(lambda k: k or None)] = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.1
    max_new_tokens: Annotated[int, Field(ge=1)] = 2048
    seed: Annotated[int, Field(ge=-(2**64), le=2**64)] = 0
    guards: bool = True
    speculate: bool = True
    accept_above: Annotated[float, Field(ge=0, le=1)] | None = None
    alternatives: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def divisor(self) -> float:
        """What logits are divided by. At temperature 0 they stay as they are, and the best token is picked."""
        return max(self.temperature, COLDEST) if self.temperature else 1.0
