import torch
import torch.nn.functional as F
from torch import nn

from neuronx_distributed.collectives import all_gather, all_reduce
from neuronx_distributed.state import degree_for_layer


class ParallelLayer(nn.Module):
    """`split` names each sharded parameter's axis. The others go whole to every rank."""

    def __init__(self, size, pad, stride=1):
        super().__init__()
        self.ranks, self.pad, self.stride = degree_for_layer(), pad, stride
        self.pad_size = -size % self.ranks if pad else 0
        assert (size + self.pad_size) % self.ranks == 0, f"{size} is not divisible by {self.ranks}"
        self.size, self.share = size, (size + self.pad_size) // self.ranks
        self.scale = None

    def multiply(self, x):
        if self.pad and self.training:
            raise RuntimeError("`pad=True` is only supported for inference. Set model.eval()")
        y = x @ self.weight.to(x.dtype if self.scale is not None else self.weight.dtype).t()
        return y if self.scale is None else y.float().mul_(self.scale.t()[None]).to(y.dtype)  # fails on 2-D


def _unset(*shape, dtype):
    return nn.Parameter(torch.zeros(shape, dtype=dtype))


class ColumnParallelLinear(ParallelLayer):
    def __init__(
        self, input_size, output_size, bias=True, gather_output=True, dtype=torch.float32, *, stride=1, pad=False
    ):
        super().__init__(output_size, pad, stride)
        self.gather_output = gather_output
        self.weight = _unset(self.share, input_size, dtype=dtype)
        self.bias = _unset(self.share * (self.ranks if gather_output else 1), dtype=dtype) if bias else None
        self.split = {"weight": 0, "scale": 0} | ({} if gather_output else {"bias": 0})

    def forward(self, x):
        y = self.multiply(x)
        if self.gather_output:
            y = all_gather(y, self.ranks)
            if self.pad_size and self.scale is None:  # the quantised layer leaves its padding on
                y = y[..., : self.size]
        return y if self.bias is None else y + self.bias


class RowParallelLinear(ParallelLayer):
    def __init__(
        self,
        input_size,
        output_size,
        bias=True,
        input_is_parallel=False,
        dtype=torch.float32,
        *,
        pad=False,
        reduce_dtype=torch.float32,
    ):
        super().__init__(input_size, pad)
        self.input_is_parallel, self.reduce_dtype = input_is_parallel, reduce_dtype
        self.weight = _unset(output_size, self.share, dtype=dtype)
        self.bias = _unset(output_size, dtype=dtype) if bias else None
        self.split = {"weight": 1}

    def forward(self, x):
        y = self.multiply(x if self.input_is_parallel else x[..., : self.share])  # rank 0's slice, baked in
        y = all_reduce(y.to(self.reduce_dtype), self.ranks).to(y.dtype)
        return y if self.bias is None else y + self.bias


class SPMDRank(ParallelLayer):
    def __init__(self, world_size, tensor_model_parallel_size=None):
        super().__init__(world_size, pad=False)
        self.rank = nn.Parameter(torch.zeros(1, dtype=torch.int32), requires_grad=False)
        self.split = {"rank": 0}

    def get_rank(self):
        return self.rank


class ParallelEmbedding(ParallelLayer):
    def __init__(self, num_embeddings, embedding_dim, *, dtype=torch.float32, shard_across_embedding=False, pad=False):
        super().__init__(embedding_dim if shard_across_embedding else num_embeddings, pad)
        self.split = {"weight": int(shard_across_embedding)}
        shape = (num_embeddings, self.share) if shard_across_embedding else (self.share, embedding_dim)
        self.weight = _unset(*shape, dtype=dtype)

    def forward(self, ids):
        if self.split["weight"]:
            return all_gather(F.embedding(ids.long(), self.weight), self.ranks)
        ours = ids < self.share  # rank 0's range, baked in
        return all_reduce(F.embedding((ids * ours).long(), self.weight) * ours[..., None], self.ranks)
