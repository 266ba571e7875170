"""As torch operations, so that a tape records them; on XLA tensors, as XLA's own."""

import torch

_library = torch.library.Library("standin", "DEF")
_library.define("all_reduce(Tensor x) -> Tensor")
_library.define("all_gather(Tensor x, int ranks) -> Tensor")
_library.impl("all_reduce", lambda x: x.clone(), "CompositeExplicitAutograd")
_library.impl("all_gather", lambda x, ranks: torch.cat([x] * ranks, -1), "CompositeExplicitAutograd")

ACROSS_RANKS = {"standin.all_reduce.default": sum, "standin.all_gather.default": lambda parts: torch.cat(parts, -1)}


def start_graph():
    """XLA chains collectives through one token, which would drag every earlier graph into the next."""
    import torch_xla

    torch_xla._XLAC._set_all_reduce_token(str(torch_xla.device()), None)


def all_reduce(x, ranks):
    if ranks == 1:
        return x
    if x.device.type != "xla":
        return torch.ops.standin.all_reduce(x)
    import torch_xla

    return torch_xla._XLAC._xla_all_reduce("sum", x, 1.0, [list(range(ranks))], False)  # xm's skips a lone process


def all_gather(x, ranks):
    if ranks == 1:
        return x
    if x.device.type != "xla":
        return torch.ops.standin.all_gather(x, ranks)
    import torch_xla.core.xla_model as xm

    return xm.all_gather(x, dim=x.ndim - 1, groups=[list(range(ranks))], pin_layout=False)
