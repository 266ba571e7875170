from neuronx_distributed.collectives import all_gather
from neuronx_distributed.state import current


def gather_from_tensor_model_parallel_region(input_, process_group=None):
    assert current.degree, "NxD parallel state has not been initialized"
    return all_gather(input_, current.degree)
