"""Tells the demo model from a real one."""

from functools import cache

from la_neuron.demo import CHECKPOINT, LABELS
from la_neuron.engine.checkpoint.config import ModelConfig, read_config


@cache
def _demo_config() -> ModelConfig:
    return read_config(CHECKPOINT)


def is_demo_model(config: ModelConfig) -> bool:
    """True of a shallow build of it too."""
    return config.with_layers(1) == _demo_config().with_layers(1)


def demo_notices(config: ModelConfig, labels: list[str]) -> list[str]:
    unknown = [label for label in labels if not any(known in label for known in LABELS)]
    if not unknown or not is_demo_model(config):
        return []
    return [
        f"the demo model knows only {', '.join(LABELS)}, so its answer for {', '.join(map(repr, unknown[:5]))} means "
        "nothing. For other things, use nvidia/LocateAnything-3B"
    ]
