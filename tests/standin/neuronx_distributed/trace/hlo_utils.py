"""Both functions edit the trace's HLO in place."""

from neuronx_distributed.trace.functions import layout_of


def mark_weights_for_wlo(trace_artifacts, weights_to_skip_layout_optimization=None):
    if invalid := (weights_to_skip_layout_optimization or set()) - trace_artifacts.weight_name_to_idx.keys():
        raise RuntimeError(f"Weight layout optimization marking failed: Invalid weights in skip set: {invalid}")
    trace_artifacts.hlo.is_marked = True


def apply_layout_transformation(trace_artifacts, priority_model_trace_artifacts, wlo_artifacts, key=None):
    weights = trace_artifacts.weight_name_to_idx.keys()
    if not weights or weights - priority_model_trace_artifacts.weight_name_to_idx.keys():
        raise RuntimeError(f"Weight layout transformation failed for {key}: no weights, or not the priority graph's")
    if trace_artifacts.hlo.layout is not None:
        raise RuntimeError(f"Weight layout transformation failed for {key}: it has been rewritten already")
    trace_artifacts.hlo.layout = layout_of(wlo_artifacts)
