"""A back end that replays scripted answers under the real engine, for faults that the demo model cannot make."""

from functools import cache

import numpy as np
import tokenizers

from la_neuron import NeuronDetector
from la_neuron.engine.backends.static import GraphOutput, StaticBackend
from la_neuron.engine.checkpoint.config import WINDOW, SpecialTokens
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.graphs import UnpaddedPlan
from la_neuron.engine.profiles import Profile
from tests.support.logits import summary_of
from tests.support.recorded import TINY

SURE = 30.0


@cache
def tiny():
    checkpoint = Checkpoint(TINY)
    return checkpoint, tokenizers.Tokenizer.from_str(checkpoint.tokenizer.definition)


def token_ids(answer):
    """Special tokens are read as such, as the model would write them."""
    return tiny()[1].encode(answer).ids


def box(*coordinates):
    return "<box>" + "".join(f"<{value}>" for value in coordinates) + "</box>"


class ScriptedBackend(StaticBackend):
    """`script(prompt, brightness)` gives an answer's text, from the prompt's and from the image's mean in 0 to 1.

    The answer is followed by the end token. `before_pass(graph, inputs)` may wait, or raise.
    """

    def __init__(self, script, before_pass=None, **profile):
        sizes = {"patches": [1024], "context_rows": [512], "cache_length": [4096], "slots": 8}
        sizes |= {"window_rows": [256]} | profile
        super().__init__("scripted", tiny()[0], UnpaddedPlan(Profile(**sizes)))
        self.script = script if callable(script) else lambda *_: script
        self.before_pass = before_pass or (lambda graph, inputs: None)
        self.markup = SpecialTokens(self.source.config)
        self.closing = token_ids("<|im_end|>\n<|im_start|>assistant\n")
        self.answer_ids = cache(lambda *seen: [*token_ids(self.script(*seen)), self.markup.end])
        self.clear_cache()

    def clear_cache(self):
        shape = self.plan.cache
        self.cache = np.zeros((shape.slots, shape.positions, 2))  # each entry's token, and its image's brightness

    def encode(self, graph, inputs):
        self.before_pass(graph, inputs)
        shape = (graph.rows // 4, self.source.config.text_config.hidden_size)
        return np.full(shape, inputs["patches"].mean() / 2 + 0.5, np.float32)

    def _copy(self, graph, inputs):
        self.before_pass(graph, inputs)
        self.cache[inputs["slot"], : graph.length] = self.cache[inputs["source"], : graph.length]

    def _decode(self, graph, inputs):
        self.before_pass(graph, inputs)
        positions = inputs["write_position"]
        self.cache[inputs["write_slot"], positions, 0] = inputs["tokens"]
        self.cache[inputs["write_slot"], positions, 1] = inputs["features"][..., 0] if "features" in inputs else 0
        logits = np.zeros((graph.batch, graph.logit_rows, self.source.config.text_config.vocab_size), np.float32)
        for entry in range(graph.batch):
            rows = inputs["logit_rows"][entry] % graph.rows if "logit_rows" in inputs else range(graph.rows)
            predicted = self._predicted({name: each[entry] for name, each in inputs.items()})
            logits[entry, range(graph.logit_rows), predicted[rows]] = SURE
        return GraphOutput(lambda: summary_of(logits, inputs["temperature"], self.markup), logits.__getitem__)

    def _predicted(self, given):
        """The token of each row of one batch entry, in which each step is its causal rows and then its windows."""
        slots, positions, sees = given["write_slot"], given["write_position"], given["row_mask"]
        is_causal, predicted, upcoming = positions < self.plan.cache.length, np.zeros(len(slots), int), None
        for row in np.flatnonzero(sees.diagonal()):
            if is_causal[row]:
                if not (row and is_causal[row - 1] and slots[row - 1] == slots[row]):
                    end = positions[is_causal & (slots == slots[row])].max() + 1
                    upcoming = self._upcoming(self.cache[slots[row], :end])
                predicted[row] = upcoming(positions[row] + 1)[0]
            elif is_causal[row - 1] or not sees[row, row - 1]:
                start = given["cache_mask"].sum() + sees[row].sum() - WINDOW + 1
                predicted[row : row + WINDOW] = self._unit(upcoming(start))
        return predicted

    def _upcoming(self, entries):
        tokens = entries[:, 0].astype(int).tolist()
        image_start = tokens.index(token_ids("<img>")[0]) + 1 if token_ids("<img>")[0] in tokens else len(tokens)
        if self.markup.end not in tokens[image_start:]:
            return lambda length: [self.markup.end]
        text_end = tokens.index(self.markup.end, image_start)
        text = tiny()[0].tokenizer.decode(tokens[tokens.index(token_ids("</img>")[0]) + 1 : text_end])
        answer, start = self.answer_ids(text, float(entries[image_start, 1])), text_end + len(self.closing)
        return lambda length: answer[max(0, length - start) :][:WINDOW] or [self.markup.end]

    def _unit(self, tokens):
        closers = (self.markup.box_end, self.markup.ref_end, self.markup.end)
        length = next((at + 1 for at, token in enumerate(tokens) if token in closers), WINDOW)
        return (tokens[:length] + [self.markup.null] * WINDOW)[:WINDOW]


def scripted(script, before_pass=None, options=None, **profile):
    return NeuronDetector(ScriptedBackend(script, before_pass, **profile), **(options or {}))
