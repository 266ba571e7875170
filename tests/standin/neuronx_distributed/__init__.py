"""A stand-in for the public interface of neuronx-distributed 0.17, for tests. It is never shipped.

It traces once, as rank 0, and replays that graph on every rank's shards with real collectives. It refuses what the SDK
refuses, and is silent where the SDK is: dtypes do not route, missing keys are ignored, rank 0 can be baked in.
"""

from neuronx_distributed.model import NxDModel
from neuronx_distributed.sharding import shard_checkpoint
from neuronx_distributed.state import NxDParallelState

__all__ = ["NxDModel", "NxDParallelState", "shard_checkpoint"]
