"""What the host and the graphs agree on: graph shapes, their inputs, the cache and the logit summary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from la_neuron.checkpoint.config import WINDOW, ModelConfig

STEP_ROWS = 2 * WINDOW  # a window pass carries six causal rows and six window rows; the head reads no more
MAX_SCORE_BYTES = 256 * 2**20  # of attention. Neuron refuses a tensor of 4 GB; a smaller one also spares the host

# A row of the logit summary holds, as float32:
#   the logits of `Markup.ids`; the logits of the text candidates; those candidates' ids;
#   the best omitted logit m; the sum of exp((logit - m) / temperature) over the omitted; the whole row's log-sum-exp.
CANDIDATE_GROUPS = 128
BEST_PER_GROUP = 2
CANDIDATES = CANDIDATE_GROUPS * BEST_PER_GROUP
ABSENT_LOGIT = -1e20  # stands where a group has no token left; finite after any penalty and temperature

Family = Literal["vision", "context", "copy", "window", "token"]
Part = Literal["vision", "text"]
PARTS: tuple[Part, ...] = ("vision", "text")


@dataclass(frozen=True)
class CacheShape:
    slots: int
    length: int
    spare: int  # entries after the last slot, one for each padded row of the largest pass

    @property
    def size(self) -> int:
        return self.slots * self.length + self.spare


@dataclass(frozen=True)
class Graph:
    """One fixed shape of the model. `copy` is a context graph that first copies another slot into its own."""

    family: Family
    rows: int  # patches, for vision
    length: int = 0
    batch: int = 1
    takes_slots: bool = True  # otherwise row i of the batch is slot i

    @property
    def part(self) -> Part:
        return "vision" if self.family == "vision" else "text"

    @property
    def reads_prompt(self) -> bool:
        return self.family in ("context", "copy")

    @cached_property
    def name(self) -> str:
        if self.family == "vision":
            return f"vision_p{self.rows}"
        size = f"r{self.rows}" if self.reads_prompt else f"b{self.batch}"
        return f"{self.family}_{size}_l{self.length}"

    def inputs(self, config: ModelConfig) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each argument of `forward`. Neuron has no 64-bit numbers."""
        vision, text = config.vision_config, config.text_config
        if self.family == "vision":
            angles = ((self.rows, vision.head_size // 2), "float32")
            return {
                "patches": ((self.rows, vision.patch_values), "float32"),
                "positions": ((self.rows, vision.hidden_size), "float32"),
                "cos": angles,
                "sin": angles,
                "is_patch": ((self.rows,), "int32"),
            }
        per_row = ((self.batch, self.rows), "int32")
        inputs: dict[str, tuple[tuple[int, ...], str]] = {
            "tokens": per_row,
            **dict.fromkeys(("cos", "sin"), ((self.batch, self.rows, text.head_size // 2), "float32")),
            **dict.fromkeys(("write_at", "visible_to", "hidden_key"), per_row),
            "key_index": ((self.length,), "int32"),
            "temperature": ((self.batch,), "float32"),
        }
        if self.takes_slots:
            inputs["slot"] = ((self.batch,), "int32")
        if self.family == "copy":
            inputs["source"] = ((1,), "int32")
        if self.reads_prompt:
            inputs["features"] = ((self.batch, self.rows, text.hidden_size), "float32")
            inputs["is_image"] = per_row
        return inputs
