"""Trains the demo model afresh, on the package's own modules. docs/development.md explains the recipe.

python -m scripts.train_demo OUT [--steps N]
"""

import argparse
import math
import random
import shutil
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from la_neuron import demo
from la_neuron.engine.artifact.weights import FUSED, checkpoint_tensor
from la_neuron.engine.backends.patches import PatchMaker
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    PATCH_PROJECTION,
    POSITION_TABLE,
    release_name,
    tensor_shapes,
)
from la_neuron.engine.graphs import CacheShape
from la_neuron.engine.model.attention import rotate
from la_neuron.engine.model.decoder import Decoder
from la_neuron.engine.model.layers import Layers
from la_neuron.engine.model.vision import VisionEncoder
from scripts.lessons import BACKGROUND, NONE, STEP, STEPS, Lesson, LessonMaker, Row

LEARNING_RATE = 3e-3
WARM_STEPS = 60
SMALL_SIDES, MIDDLE_SIDES, LARGE_SIDES = [112, 140, 168], [112, 140, 168, 196, 224], [224, 280, 336, 392, 448]
DAMPED = ("wo.weight", "fc1.weight", "o_proj.weight", "down_proj.weight")  # they add to the residual stream


def waves(shares: Tensor, count: int) -> Tensor:
    orders = torch.arange(1, count + 1)
    angles = shares[..., None] * orders * math.pi / 2
    return torch.cat([angles.sin(), angles.cos()], -1) / orders.repeat(2).sqrt()


class Student(nn.Module):
    """The model, with what only training needs.

    Positions and coordinates are learnt mixes of smooth waves, so that neighbours start out alike. Two probes, and a
    loss on where one head looks, show the three layers the way: fetch the label, find its shapes, take the next one.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.text_config.hidden_size
        self.vision = VisionEncoder(config, Layers(torch.float32))
        self.text: Any = Decoder(config, CacheShape(1, 0, 0), Layers(torch.float32))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=(0.4 if name.endswith(DAMPED) else 1) / math.sqrt(weight.shape[1]))
            else:
                nn.init.constant_(weight, 0 if name.endswith("bias") else 0.3 if name == "text.norm.weight" else 1)
        self.coordinates = torch.tensor(self.text.markup.coordinates[::STEP])
        rows = nn.init.normal_(self.text.get_parameter("embed_tokens.weight"), std=0.5)
        rows[self.coordinates] = 0.3 * torch.randn(width)
        del self.text.lm_head  # tied to the embedding

        side = config.vision_config.init_pos_emb_height
        axis = waves((torch.arange(side) + 0.5) / side, 6)
        self.grid = torch.cat([axis[:, None].expand(-1, side, -1), axis.expand(side, -1, -1)], -1)
        self.ruler = waves(torch.linspace(0, 1, STEPS), 16)
        self.grid_mix = nn.Parameter(0.3 * torch.randn(self.grid.shape[-1], config.vision_config.hidden_size))
        self.ruler_mix = nn.Parameter(0.25 * torch.randn(self.ruler.shape[-1], width))
        self.cell_probe, self.label_probe = nn.Linear(width, BACKGROUND + 1 + 4 * STEPS), nn.Linear(width, BACKGROUND)
        self.patches = PatchMaker(config, self.grid.numpy())
        self.requires_grad_()

    def embedding(self) -> Tensor:
        return self.text.embed_tokens.weight.index_add(0, self.coordinates, self.ruler @ self.ruler_mix)

    def see(self, lesson: Lesson) -> Tensor:
        inputs = {k: torch.from_numpy(v) for k, v in self.patches.inputs(lesson.image, lesson.image.patches).items()}
        return self.vision(**inputs | {"positions": inputs["positions"] @ self.grid_mix})[0]

    def read(self, lesson: Lesson, features: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's rows, and the guiding loss."""
        rows, text = Row(*torch.tensor([astuple(row) for row in lesson.rows]).T), self.config.text_config
        length, start, end = len(lesson.rows), lesson.image_start, lesson.image_start + len(features)
        x = embedding[rows.token].slice_scatter(features, 0, start, end)
        position, sees_below, window, kind, shape = map(
            torch.as_tensor, (rows.position, rows.sees_below, rows.window, rows.kind, rows.shape)
        )
        angles = position[:, None] * text.rope_theta ** -(torch.arange(0, text.head_size, 2) / text.head_size)
        turn = angles.cos(), angles.sin()
        visible = (torch.arange(length) < sees_below[:, None]) | ((window[:, None] == window) & (window > 0))
        cells = torch.from_numpy(lesson.cells)
        looks = [
            F.pad((cells[:, at] == of[:, None]) & (of[:, None] >= 0), (start, length - end))
            for at, of in enumerate((kind, shape))
        ]
        looks[0][:, end] = (kind >= 0) & ~looks[0].any(-1)  # with none of its class, at the image's end
        given = self.text.masked_attention(turn[0][None], turn[1][None], torch.zeros(1, 0), visible[None], None)
        guide = x.new_zeros(())
        for depth, layer in enumerate(self.text.layers):
            if depth == 1:
                guide = guide + F.cross_entropy(self.label_probe(F.rms_norm(x, x.shape[-1:])), kind)
            if depth and (asked := looks[depth - 1].any(-1)).any():
                heads = layer.self_attn.qkv_proj(layer.input_layernorm(x)).unflatten(1, (-1, text.head_size))
                query, key = rotate(heads[:, 0], *turn), rotate(heads[:, text.num_attention_heads], *turn)
                scores = (query[asked] @ key.T / math.sqrt(text.head_size)).masked_fill(~visible[asked], -1e9)
                guide = guide - scores.log_softmax(-1).masked_fill(~looks[depth - 1][asked], -1e9).logsumexp(-1).mean()
            x = layer(x, given)
        return self.text.norm(x), guide

    def loss(self, lesson: Lesson, embedding: Tensor, progress: float) -> tuple[Tensor, Tensor]:
        """All the losses together, and the answer's alone. The help fades, and coordinate targets sharpen."""
        features = self.see(lesson)
        rows, guide = self.read(lesson, features, embedding)
        targets, cells = torch.tensor([row.target for row in lesson.rows]), torch.from_numpy(lesson.cells)
        steps, spread = torch.arange(STEPS), 1 - 0.7 * min(1.0, 1.3 * progress)
        blur = (-((steps[:, None] - steps) ** 2) / 2 / spread**2).softmax(-1)
        wanted = F.one_hot(targets[targets != NONE], len(embedding)).float()
        wanted[:, self.coordinates] = wanted[:, self.coordinates] @ blur
        answer = F.cross_entropy(rows[targets != NONE] @ embedding.T, wanted)
        hints, inside, helping = self.cell_probe(features), cells[:, 1] >= 0, 1 - 0.8 * progress
        loss = 2 * answer + 0.5 * helping * guide + F.cross_entropy(hints[:, : BACKGROUND + 1], cells[:, 0])
        if inside.any():
            sides = hints[inside, BACKGROUND + 1 :].reshape(-1, STEPS)
            loss = loss + helping * F.cross_entropy(sides, blur[cells[inside, 2:].flatten()])
        return loss, answer.detach()

    def save(self, out: Path) -> None:
        """A checkpoint in the release's layout, with the demo model's config and tokenizer."""
        learnt = self.vision.state_dict(prefix="vision.") | self.text.state_dict(prefix="text.")
        names = tensor_shapes(self.config).keys() - {HEAD, POSITION_TABLE}
        tensors = {name: checkpoint_tensor(name, learnt.__getitem__, self.config) for name in names}
        side = self.config.vision_config.patch_size
        tensors |= dict.fromkeys((EMBEDDING, HEAD), self.embedding()) | {
            POSITION_TABLE: self.grid @ self.grid_mix,
            PATCH_PROJECTION: tensors[PATCH_PROJECTION].reshape(-1, 3, side, side),
        }
        shutil.copytree(demo.CHECKPOINT, out, ignore=shutil.ignore_patterns("*.safetensors"))
        stored = {release_name(name): tensor.detach().bfloat16() for name, tensor in tensors.items()}
        save_file(stored, out / "model.safetensors")


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum. torch's own works in bfloat16, which takes most CPUs far longer."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            rows = group["fused_rows"].get(weight, len(weight))
            for matrix, step in zip(weight.split(rows), weight.grad.lerp(momentum, 0.95).split(rows), strict=True):
                left, _, right = torch.linalg.svd(step, full_matrices=False)
                size = 0.2 * math.sqrt(max(matrix.shape))  # as large as AdamW's step
                matrix -= group["lr"] * (size * left @ right + 0.02 * matrix)


def train(student: Student, steps: int, batch: int = 16) -> Iterator[float]:
    """Yields each step's loss on the answers."""
    rng = random.Random(0)
    maker, weights = LessonMaker(Checkpoint(demo.CHECKPOINT), rng), dict(student.named_parameters())
    matrices = {name for name in weights if name.endswith(".weight") and weights[name].ndim == 2} - {EMBEDDING}
    text = student.config.text_config
    qkv_rows = [text.hidden_size, *[text.num_key_value_heads * text.head_size] * 2]  # each takes its own step
    fused_rows = {weights[name]: qkv_rows for name in matrices if FUSED in name}
    optimisers = [
        Muon([weights[name] for name in sorted(matrices)], {"fused_rows": fused_rows}),
        torch.optim.AdamW(
            [weights[name] for name in weights if name not in matrices], betas=(0.9, 0.98), weight_decay=0
        ),
    ]
    for step in range(steps):
        progress = step / steps
        sides = SMALL_SIDES if progress < 0.25 else MIDDLE_SIDES if rng.random() < 0.75 else LARGE_SIDES
        count, embedding = batch if sides is not LARGE_SIDES else max(1, batch // 3), student.embedding()
        lessons = [maker.lesson((rng.choice(sides), rng.choice(sides))) for _ in range(count)]
        losses, answers = zip(*(student.loss(lesson, embedding, progress) for lesson in lessons), strict=True)
        torch.stack(losses).mean().backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / WARM_STEPS, (1.01 - progress) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        yield float(torch.stack(answers).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the demo model afresh, on generated scenes.")
    parser.add_argument("out", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=8000)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Choose a new folder")
    torch.manual_seed(0)
    student, losses = Student(Checkpoint(demo.CHECKPOINT).config), []
    for step, loss in enumerate(train(student, arguments.steps), 1):
        losses.append(loss)
        if step == 1 or step % 50 == 0:
            print(f"step {step}: loss on the answers {np.mean(losses[-50:]):.3f}", flush=True)
    student.save(arguments.out)


if __name__ == "__main__":
    main()
