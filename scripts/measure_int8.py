"""Measures the error of int8 and bfloat16 weights with real trained models: a decoder in our modules, and a ViT.

python -m scripts.measure_int8
"""

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from la_neuron import demo
from la_neuron.engine.artifact.weights import graph_tensor, quantized, scale_name
from la_neuron.engine.backends.base import Entry
from la_neuron.engine.backends.cpu import CpuLayers, PackedInt8Linear, can_pack
from la_neuron.engine.backends.input_builder import InputBuilder
from la_neuron.engine.checkpoint.config import STEP_ROWS, ModelConfig, TextConfig, read_config
from la_neuron.engine.checkpoint.tensors import is_quantized
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import DTYPE_BYTES, CacheShape, Graph, in_token_order
from la_neuron.engine.model.decoder import Decoder
from la_neuron.engine.model.layers import Int8Linear, Layers, Linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Llama's decoder, which is Qwen2's without biases
ENCODER = "facebook/dinov2-small"
TOKENS = 384
TEXT = (
    "The harbour was quiet in the early morning. Two fishing boats lay at the quay, and a man in a yellow coat was "
    "mending a net beside them. Behind him the town climbed the hill in rows of white houses, with the church at the "
    "top. By noon the market would be full of people buying bread, cheese and fish, and the children would be back "
    "from school. A computer reads a picture as a grid of numbers. To find an object, it must decide which of those "
    "numbers belong together, and then give the corners of a box around them. This is easy for a person and hard for "
    "a machine, because the same object looks different from every side and in every light. To make soup, cut an "
    "onion and two carrots into small pieces, and fry them in butter until they are soft. Add a litre of water, some "
    "salt and a handful of lentils, and let it simmer for half an hour. def mean(values): return sum(values) / "
    "len(values). The function takes a list of numbers and returns their average; it fails if the list is empty. "
    "Dear Sir or Madam, I am writing to ask about the invoice of 12 March, which lists three items that we did not "
    "order. Please send a corrected copy by the end of the month. Water boils at 100 degrees at sea level, and at a "
    "lower temperature in the mountains, where the air is thinner. That is why an egg takes longer to cook there. "
    "The train left the station at a quarter past nine and reached the coast three hours later. We walked along the "
    "beach until it began to rain, and then found a small hotel with a view of the lighthouse. In the evening we "
    "played cards and made plans for the next day, but when we woke the storm had closed the road to the north."
)


def our_decoder(config: ModelConfig, theirs: dict[str, torch.Tensor], cache: CacheShape, form: str) -> Decoder:
    dtype, in_graph = torch.bfloat16 if "bfloat16" in form else torch.float32, "int8 weights" in form
    on_cpu = "int8" if "int8 arithmetic" in form else None
    layers = CpuLayers(dtype, on_cpu) if on_cpu else Layers(dtype, Int8Linear if in_graph else Linear)
    decoder, weights = Decoder(config, cache, layers), {}
    for name, wanted in decoder.named_parameters():
        if name.endswith(".bias"):
            weights[name] = torch.zeros_like(wanted)
        elif name.endswith(".weight"):
            weights[name] = graph_tensor(f"text.{name}", lambda key: theirs[key.removeprefix("text.")], config)
            if in_graph and is_quantized(f"text.{name}"):
                matrix, weights[scale_name(name)] = quantized(weights[name])
                weights[name] = matrix.T
    decoder.load_state_dict(weights)
    for name, layer in list(decoder.named_modules()):
        if on_cpu and isinstance(layer, Linear):
            decoder.set_submodule(name, PackedInt8Linear(layer.weight, layer.bias, dtype))
    return decoder


def our_logits(config: ModelConfig, theirs: dict[str, torch.Tensor], tokens: list[int], form: str) -> torch.Tensor:
    cache = CacheShape(1, len(tokens), STEP_ROWS)
    decoder, builder = our_decoder(config, theirs, cache, form), InputBuilder(config.text_config, cache)
    graph, rows = Graph("window", STEP_ROWS, len(tokens)), []
    for start in range(0, len(tokens), STEP_ROWS):
        inputs, _ = builder.build(graph, [Entry(0, Step(start, tokens[start : start + STEP_ROWS]), 1.0)])
        rows.append(decoder(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0])
    return torch.from_numpy(in_token_order(torch.cat(rows).float().numpy(), config.text_config.vocab_size))


def vision_error() -> float:
    """Of a trained encoder's features, with its blocks' products in int8."""
    model = AutoModel.from_pretrained(ENCODER).float().eval()
    pixels = torch.from_numpy(np.array(Image.open(demo.SAMPLE_PICTURE).convert("RGB").resize((224, 224))))
    pixels = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    reference = model(pixels).last_hidden_state
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            product = PackedInt8Linear(layer.weight, layer.bias, torch.float32)
            product.register_forward_pre_hook(lambda _, inputs: inputs[0][0])  # ours take rows with no batch
            product.register_forward_hook(lambda _, inputs, output: output[None])
            model.set_submodule(name, product)
    return float((model(pixels).last_hidden_state - reference).norm() / reference.norm())


@torch.no_grad()
def main() -> None:
    model, base = AutoModelForCausalLM.from_pretrained(MODEL).float(), read_config(demo.CHECKPOINT)
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)[:TOKENS]
    tokens = tokens[: len(tokens) - len(tokens) % STEP_ROWS]
    config = base.model_copy(
        update={
            "text_config": TextConfig(**base.text_config.model_dump(exclude={"rope_theta"}) | model.config.to_dict())
        }
    )
    weights = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}
    reference = model(torch.tensor([tokens])).logits[0]

    def perplexity(logits: torch.Tensor) -> float:
        return float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp())

    print(f"{MODEL}, {len(tokens)} tokens, against transformers in float32 (perplexity {perplexity(reference):.2f})")
    for form in (kind + dtype for kind in ("", "int8 weights in ", "int8 arithmetic in ") for dtype in DTYPE_BYTES):
        if form == "int8 arithmetic in bfloat16" and not can_pack("bfloat16"):
            print(f"{form}: needs AVX-512")
            continue
        logits = our_logits(config, weights, tokens, form)
        error = float((logits - reference).square().mean().sqrt() / reference.var(dim=1).mean().sqrt())
        agreement = np.mean((logits.argmax(1) == reference.argmax(1)).numpy())
        print(
            f"{form}: relative error {error:.2g}, same best token {agreement:.1%}, perplexity {perplexity(logits):.2f}"
        )
    print(f"{ENCODER}, int8 arithmetic in float32: relative error of the features {vision_error():.2g}")


if __name__ == "__main__":
    main()
