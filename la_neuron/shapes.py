"""What the host and the graphs agree on: graph shapes, their inputs, the KV cache and the logit summary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from la_neuron.checkpoint.config import WINDOW, ModelConfig

TILE = 128  # a NeuronCore works on this many rows at a time
STEP_ROWS = 2 * WINDOW  # a window pass carries six causal rows and six window rows; the head reads no more
MAX_SCORE_BYTES = 256 * 2**20  # of attention. Neuron refuses a tensor of 4 GB; a smaller one also spares the host
VOCABULARY_MULTIPLE = 8 * TILE  # so that each of up to eight ranks holds whole tiles of the head
DTYPE_BYTES = {"float32": 4, "bfloat16": 2}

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
InputSpecs = dict[str, tuple[tuple[int, ...], str]]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_token_ids(vocabulary: int) -> np.ndarray:
    """The token of each of the head's outputs, as [groups, tokens a group]. Ids past the vocabulary are padding.

    Tokens with neighbouring ids, such as digits, go to different groups, so that they do not crowd each other out of
    the summary. The head's rows are arranged in this order, which puts each group along the last axis for free.
    """
    return np.arange(round_up(vocabulary, VOCABULARY_MULTIPLE)).reshape(-1, CANDIDATE_GROUPS).T


def in_token_order(logits: np.ndarray, vocabulary: int) -> np.ndarray:
    """The head's outputs [rows, padded vocabulary] to [rows, vocabulary]."""
    return logits.reshape(len(logits), CANDIDATE_GROUPS, -1).swapaxes(1, 2).reshape(len(logits), -1)[:, :vocabulary]


@dataclass(frozen=True)
class CacheShape:
    slots: int
    length: int
    spare: int  # positions after each slot's last, which nothing reads. Rows that are not kept are written there

    @property
    def positions(self) -> int:
        return self.length + self.spare

    def spare_places(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A slot and a position for each of that many rows. No two are the same, as their writes would race."""
        positions, slots = np.divmod(np.arange(rows, dtype=np.int32), self.slots)
        return slots, self.length + positions


@dataclass(frozen=True)
class Graph:
    """One fixed shape of the model. `copy` runs no layer: it copies one slot of the KV cache to another."""

    family: Family
    rows: int  # patches, for vision
    length: int = 0  # the cached positions that it reads
    batch: int = 1
    takes_slots: bool = True  # otherwise row i of the batch is slot i

    @property
    def part(self) -> Part:
        return "vision" if self.family == "vision" else "text"

    @property
    def logit_rows(self) -> int:
        return min(self.rows, STEP_ROWS)

    @cached_property
    def name(self) -> str:
        if self.family == "vision":
            return f"vision_p{self.rows}"
        if self.family == "copy":
            return f"copy_l{self.length}"
        size = f"r{self.rows}" if self.family == "context" else f"b{self.batch}"
        return f"{self.family}_{size}_l{self.length}"

    def inputs(self, config: ModelConfig, dtype: str = "float32", logit_summary: bool = True) -> InputSpecs:
        """The shape and dtype of each argument of `forward`, in a model of that dtype. Neuron has no 64-bit numbers."""
        vision, text = config.vision_config, config.text_config
        if self.family == "vision":
            return {
                "patches": ((self.rows, vision.patch_values), dtype),
                "positions": ((self.rows, vision.hidden_size), dtype),
                **dict.fromkeys(("cos", "sin"), ((self.rows, vision.head_size // 2), "float32")),
                "is_patch": ((self.rows,), "int32"),
            }
        if self.family == "copy":
            return dict.fromkeys(("slot", "source"), ((1,), "int32"))
        rows, logit_rows = (self.batch, self.rows), (self.batch, self.logit_rows)
        inputs: InputSpecs = {
            **dict.fromkeys(("tokens", "write_slot", "write_position"), (rows, "int32")),
            **dict.fromkeys(("cos", "sin"), ((*rows, text.head_size // 2), "float32")),
            "cache_mask": ((self.batch, self.length), "int32"),
            "row_mask": ((*rows, self.rows), "int32"),
        }
        if logit_summary:
            inputs["temperature"] = (logit_rows, "float32")
        if self.takes_slots:
            inputs["slot"] = ((self.batch,), "int32")
        if self.logit_rows < self.rows:
            inputs["logit_rows"] = (logit_rows, "int32")
        if self.family == "context":
            inputs |= {"features": ((*rows, text.hidden_size), dtype), "is_image": (rows, "int32")}
        return inputs
