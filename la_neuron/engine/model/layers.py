"""The layers and operations that differ between back ends, and the factory that the model gets them from."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from la_neuron.engine.model.attention import Segment, attend, attend_past_padding

NORM_EPSILON = 1e-5  # of the vision encoder
WIDENED_BLOCK = 2**20  # weights widened at a time: few enough to stay in the processor's cache


def parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


class Linear(nn.Module):
    """Its weight may be narrower than its input: bfloat16 weights then give float32 answers in half the memory."""

    product: Callable[[Tensor, Tensor], Tensor] = staticmethod(F.linear)  # for the widened blocks

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, dtype=dtype)
        self.bias = parameter(outputs, dtype=dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == x.dtype:
            return F.linear(x, self.weight, self.bias)
        step = max(1, WIDENED_BLOCK // self.weight.shape[1])
        y = x.new_empty(len(x), len(self.weight))
        for start in range(0, len(self.weight), step):
            y[:, start : start + step] = self.product(x, self.weight[start : start + step].to(x.dtype))
        return y if self.bias is None else y + self.bias


class TransposedLinear(nn.Module):
    """Holds its weight as [in, out], which XLA's CPU multiplies by a few rows several times faster."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = parameter(inputs, outputs, dtype=dtype)
        self.bias = parameter(outputs, dtype=dtype) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


class Int8Linear(TransposedLinear):
    """Multiplies by the integers and scales the outputs, as neuronx-distributed's quantised layers do."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: torch.dtype) -> None:
        super().__init__(inputs, outputs, bias, dtype)
        self.weight = parameter(inputs, outputs, dtype=torch.int8)
        self.scale = parameter(outputs, 1, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        y = ((x @ self.weight.to(x.dtype)) * self.scale.reshape(-1)).to(x.dtype)
        return y if self.bias is None else y + self.bias


class Embedding(nn.Module):
    def __init__(self, tokens: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = parameter(tokens, width, dtype=dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.weight)


class Ranks(nn.Module):
    """Those that share the model out among them, as one of them sees them. Here there is only one."""

    count = 1

    def index(self) -> Tensor | int:
        return 0

    def gather(self, share: Tensor) -> Tensor:
        """Every rank's share, joined along the last axis."""
        return share


class Layers:
    """Makes the layers of one rank. Sizes are the whole model's, and linear layers take 2-D inputs.

    Under tensor parallelism `column` leaves each rank its share of the outputs, `row` takes such a share and sums
    across ranks, and `whole` gives every rank all the outputs.
    """

    degree = 1
    writes_in_place = False

    def __init__(self, dtype: torch.dtype, linear: type[Linear | TransposedLinear] = Linear) -> None:
        self.dtype = dtype
        self._linear = linear

    def column(self, inputs: int, outputs: int, bias: bool, stacked: int = 1) -> nn.Module:
        """`stacked` counts the matrices that lie one above the other in the weight, each shared out alone."""
        return self._linear(inputs, outputs, bias, self.dtype)

    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._linear(inputs, outputs, bias, self.dtype)

    def whole(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._linear(inputs, outputs, bias, self.dtype)

    def embedding(self, tokens: int, width: int) -> nn.Module:
        return Embedding(tokens, width, self.dtype)

    def ranks(self) -> Ranks:
        return Ranks()

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centred = x.float() - x.float().mean(-1, keepdim=True)
        normal = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + NORM_EPSILON)
        return (normal * weight.float() + bias.float()).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        normal = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon)
        return (normal * weight.float()).to(x.dtype)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def gelu(self, x: Tensor) -> Tensor:
        """Its tanh form, written out because torch-neuronx replaces F.gelu."""
        y = x.float()
        return (0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))).to(x.dtype)

    def attend_in_image(self, queries: Tensor, keys: Tensor, values: Tensor, is_patch: Tensor) -> Tensor:
        """Any padding follows the last patch."""
        return attend_past_padding(queries, keys, values, is_patch)

    def attend_in_text(self, queries: Tensor, *segments: Segment) -> Tensor:
        """The first segment is the pass's own rows, and every query head has the same mask."""
        return attend(queries, *segments)
