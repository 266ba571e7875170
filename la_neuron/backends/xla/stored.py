"""What is stored beside each graph's HLO, so that it runs with no model code."""

from la_neuron.compiler.artifact import GRAPHS
from la_neuron.shapes import Graph
from la_neuron.validation import Schema


class Held(Schema):
    """A tensor that stays on the device between passes."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False  # the graph takes it as [in, out]; the weight files have [out, in]


class Signature(Schema):
    parameters: list[str]
    weights: dict[str, Held]
    state: dict[str, Held]  # in the order that the graph returns them


def hlo_file(graph: Graph) -> str:
    return f"{GRAPHS}/{graph.name}.hlo"


def signature_file(graph: Graph) -> str:
    return f"{GRAPHS}/{graph.name}.json"
