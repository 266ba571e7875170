"""Tells the demo model from a real one."""

from functools import cache

from la_neuron.demo import CHECKPOINT, LABELS
from la_neuron.engine.checkpoint.config import ModelConfig, read_config

DEMO_PATCHES = 1024  # it learnt from pictures of up to 448×448 pixels


@cache
def _demo_config() -> ModelConfig:
    return read_config(CHECKPOINT)


def is_demo_model(config: ModelConfig) -> bool:
    """True of a shallow build of it too."""
    return config.with_layers(1) == _demo_config().with_layers(1)


def demo_notices(config: ModelConfig, labels: list[str], patches: int) -> list[str]:
    notices = []
    if unknown := [label for label in labels if not any(known in label for known in LABELS)]:
        notices.append(
            f"the demo model knows only {', '.join(LABELS)}, so its answer for {', '.join(map(repr, unknown[:5]))} "
            "means nothing. For other things, use nvidia/LocateAnything-3B"
        )
    if patches > DEMO_PATCHES:
        notices.append(
            f"the demo model knows only images of up to {DEMO_PATCHES:,} patches, so its boxes on this one of "
            f"{patches:,} may be wrong. Leave out max_patches, or compile it with the profile 'demo'"
        )
    return notices if notices and is_demo_model(config) else []
