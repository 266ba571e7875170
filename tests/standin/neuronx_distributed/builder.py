from neuronx_distributed.model import NxDModel
from neuronx_distributed.state import current
from neuronx_distributed.trace import functions, hlo_utils


def neuronx_cc(tag, flags, optimizes_layouts):
    """Returns the compiler's complaint, if it has one. Tests replace it to watch it, or to make it fail."""


class ModelBuilder:
    def __init__(self, model, weights_to_skip_layout_optimization=None):
        self.model, self.skipped = model, weights_to_skip_layout_optimization
        self.world_size = current.degree or 1
        self.trace_artifacts_collection = {}

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        traces = self.trace_artifacts_collection
        traces[tag or f"model_{len(traces)}"] = functions.trace(self.model, args, kwargs, spmd, self.skipped)
        return self

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        traces = self.trace_artifacts_collection
        if not traces:
            raise ValueError("No traces available for compilation. Call trace() first.")
        if priority_model_key and priority_model_key not in traces:
            raise ValueError(f"Invalid priority_model_key: {priority_model_key}")
        flags = compiler_args if isinstance(compiler_args, dict) else dict.fromkeys(traces, compiler_args)
        if traces.keys() - flags.keys():
            raise ValueError(f"Missing compiler args for buckets: {traces.keys() - flags.keys()}")
        compiled, transformer, priority = {}, None, traces.get(priority_model_key)
        try:
            for tag, trace in sorted(traces.items(), key=lambda item: item[1] is not priority):
                arguments = trace.hlo, trace.metaneff, compiler_workdir, flags[tag], tag
                if trace is priority:
                    hlo_utils.mark_weights_for_wlo(trace, trace.weight_names_to_skip)
                    compiled[tag] = functions.compile_wlo(*arguments)
                    transformer = functions.compile_layout_transformer(compiled[tag], trace.weight_name_to_idx)
                    continue
                if priority:
                    hlo_utils.apply_layout_transformation(trace, priority, compiled[priority_model_key], tag)
                compiled[tag] = functions.compile(*arguments)
        except Exception as cause:
            raise RuntimeError("Compilation process failed") from cause
        model = NxDModel(self.world_size, layout_transformer=transformer)
        try:
            for tag, trace in traces.items():
                model.add(tag, trace, compiled[tag])
        except (AssertionError, KeyError) as cause:
            raise RuntimeError(f"Failed to build NxDModel: {cause}") from cause
        return model
