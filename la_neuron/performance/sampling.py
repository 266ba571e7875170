"""The sizes of a sample of a user's requests."""

import random
import warnings

import numpy as np

from la_neuron.checkpoint.config import PATCHES_PER_TOKEN
from la_neuron.checkpoint.tokenizer import Tokenizer
from la_neuron.compiler.manifest import Build
from la_neuron.datasets.listing import list_files
from la_neuron.datasets.storage import local_copy
from la_neuron.errors import ImageError, InputError, LaNeuronWarning
from la_neuron.inputs.images import opened
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.prompts import PromptBuilder, common_length
from la_neuron.inputs.resizing import Size, fitted_sizes, patch_count, written_size
from la_neuron.performance.tuning import Sampled
from la_neuron.tasks.coverage import label_groups
from la_neuron.tasks.question import Question
from la_neuron.tasks.settings import Settings

MOST_IMAGES = 500


def sample_sizes(inputs: list[str]) -> list[Size]:
    sizes, paths = [], []
    for entry in inputs:
        if size := written_size(entry):
            sizes.append(size)
        else:
            paths += [listed.path for listed in list_files(entry)]
    for path in random.Random(0).sample(paths, min(len(paths), MOST_IMAGES)):
        try:
            with local_copy(path) as file, opened(file, path) as image:
                sizes.append(image.size)
        except ImageError as error:
            warnings.warn(f"left out of the sample: {error}", LaNeuronWarning, stacklevel=2)
    if not sizes:
        raise InputError("the sample has no image that can be read")
    return sizes


def sampled_requests(build: Build, tokenizer: Tokenizer, sizes: list[Size], questions: list[Question]) -> list[Sampled]:
    """Every question about every image. After an image's first prompt, the others copy its prefix."""
    config, profile = build.model, build.buckets
    builder = PromptBuilder(config, tokenizer, PATCHES_PER_TOKEN, profile.prompt_room)
    dot = Picture(np.zeros((1, 1, 3), np.uint8))  # one image token
    wordings = [
        question.wording(group)
        for question in questions
        for group in label_groups(len(question.labels), Settings().labels_per_prompt)
    ]
    prompts = [builder.build(dot, wording).identity for wording in wordings]
    sample, patch = [], config.vision_config.patch_size
    for size in sizes:
        patches = patch_count(
            fitted_sizes(size, config.preprocessor.in_token_limit, profile.patches[-1], patch)[1], patch
        )
        more = patches // PATCHES_PER_TOKEN - 1
        for index, ids in enumerate(prompts):
            shared = common_length(prompts[0], ids[:-1]) + more if index else 0
            sample.append(Sampled(patches, len(ids) + more, shared))
    return sample
