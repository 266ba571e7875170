"""The sizes and token ids of a model: as read from a checkpoint, and those of nvidia/LocateAnything-3B."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from la_neuron.core.errors import CheckpointError
from la_neuron.core.images.sizing import Patching
from la_neuron.core.results.boxes import MAX_COORDINATE
from la_neuron.core.validation import read_json_object, validated

WINDOW = 6  # tokens that one window predicts; the decision rules are written for this number
STEP_ROWS = 2 * WINDOW  # a window pass carries six causal rows and six window rows; the head reads no more
MAX_SEQUENCE = 16_384  # prompt plus answer, as the model was trained

Size = Annotated[int, Field(gt=0, le=2**20)]
Depth = Annotated[int, Field(gt=0, le=512)]
TokenId = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]

RELEASE_NAME = "nvidia/LocateAnything-3B"
WEIGHT_INDEX = "model.safetensors.index.json"
# `None` and `none`. The official trainer puts the second in every config, whichever of them the data spelt.
NONE_TOKENS = (4064, 6697)


class _Section(BaseModel):
    """Keys are spelt as in config.json, which has many more that do not concern inference."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class _Tower(_Section):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "_Tower":
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("hidden_size should be a multiple of 4 × num_attention_heads")
        return self


class VisionConfig(_Tower):
    patch_size: Annotated[int, Field(gt=0, le=64)]
    init_pos_emb_height: Size
    init_pos_emb_width: Size
    merge_kernel_size: tuple[Literal[2], Literal[2]]

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2


class TextConfig(_Tower):
    num_key_value_heads: Size
    vocab_size: Size
    rms_norm_eps: Positive
    rope_theta: Positive
    block_size: Literal[6]
    eos_token_id: TokenId
    null_token_id: TokenId
    text_mask_token_id: TokenId
    tie_word_embeddings: bool = False
    # Stated so that a checkpoint which computes something else is refused.
    hidden_act: Literal["silu"] = "silu"
    rope_scaling: None = None
    use_sliding_window: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _read_transformers_5_rope(cls, data: Any) -> Any:
        rope = data.get("rope_parameters") if isinstance(data, dict) else None
        if not isinstance(rope, dict):
            return data
        scaling = None if rope.get("rope_type", "default") == "default" else rope
        return {"rope_theta": rope.get("rope_theta"), **data, "rope_scaling": scaling}

    @model_validator(mode="after")
    def _heads_form_groups(self) -> "TextConfig":
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        return self

    def heads_per_rank(self, ranks: int) -> tuple[int, int]:
        """Query heads and key heads. With more ranks than key heads, each has a copy of the one that it reads."""
        return self.num_attention_heads // ranks, max(1, self.num_key_value_heads // ranks)


class ImageConfig(_Section):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    in_token_limit: Size = 25_600  # in patches, despite its name


class ModelConfig(_Section):
    vision_config: VisionConfig
    text_config: TextConfig
    preprocessor: ImageConfig
    image_token_index: TokenId
    box_start_token_id: TokenId
    box_end_token_id: TokenId
    ref_start_token_id: TokenId
    ref_end_token_id: TokenId
    coord_start_token_id: TokenId
    coord_end_token_id: TokenId
    none_token_id: TokenId

    @model_validator(mode="after")
    def _ids_are_usable(self) -> "ModelConfig":
        if self.coord_end_token_id - self.coord_start_token_id != MAX_COORDINATE:
            raise ValueError(f"coord_start_token_id to coord_end_token_id should span {MAX_COORDINATE + 1} tokens")
        ids = [*SpecialTokens(self).ids, self.image_token_index, self.text_config.text_mask_token_id]
        if max(ids) >= self.text_config.vocab_size or len(set(ids)) < len(ids):
            raise ValueError("the token ids should be distinct and below text_config.vocab_size")
        return self

    @property
    def patching(self) -> Patching:
        return Patching(self.vision_config.patch_size, self.preprocessor.in_token_limit)

    def with_none_token_of(self, other: "ModelConfig") -> "ModelConfig":
        """So that a fine-tune fits its base model's graphs, whose summary lists that token."""
        is_respelt = {self.none_token_id, other.none_token_id} == set(NONE_TOKENS)
        return self.model_copy(update={"none_token_id": other.none_token_id}) if is_respelt else self

    def with_layers(self, layers: int) -> "ModelConfig":
        """The same model with at most this many layers in each tower."""
        towers = {"vision_config": self.vision_config, "text_config": self.text_config}
        return self.model_copy(
            update={
                key: tower.model_copy(update={"num_hidden_layers": min(layers, tower.num_hidden_layers)})
                for key, tower in towers.items()
            }
        )


class SpecialTokens:
    """The ids of the tokens that give an answer its structure."""

    def __init__(self, config: ModelConfig, either_none: bool = False) -> None:
        self.box, self.box_end = config.box_start_token_id, config.box_end_token_id
        self.ref, self.ref_end = config.ref_start_token_id, config.ref_end_token_id
        self.none = config.none_token_id
        self.nones = NONE_TOKENS if either_none and self.none in NONE_TOKENS else (self.none,)
        self.null = config.text_config.null_token_id
        self.end = config.text_config.eos_token_id
        self.coordinates = range(config.coord_start_token_id, config.coord_end_token_id + 1)
        self.structural = (self.box, self.box_end, self.ref, self.ref_end, self.none, self.null, self.end)

    @property
    def ids(self) -> list[int]:
        return [*self.coordinates, *self.structural]


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no config.json, so it is not a checkpoint. Give the folder that holds config.json and the "
            ".safetensors files"
        )
    data = read_json_object(path, CheckpointError)
    if data.get("model_type") != "locateanything":
        raise CheckpointError(
            f"{folder} holds another model: its model_type is {data.get('model_type')!r}, not 'locateanything'. "
            "Use nvidia/LocateAnything-3B or a fine-tune of it"
        )
    _refuse_quantized(folder, data)
    if isinstance(data.get("text_config"), dict):
        _refuse_other_decoder(folder, data["text_config"])
    if (folder / WEIGHT_INDEX).exists():  # an MLX copy in bfloat16 need not differ in its config
        places = read_json_object(folder / WEIGHT_INDEX, CheckpointError).get("weight_map")
        refuse_mlx(folder, places if isinstance(places, dict) else [])
    preprocessor = folder / "preprocessor_config.json"
    data["preprocessor"] = read_json_object(preprocessor, CheckpointError) if preprocessor.exists() else {}
    return validated(ModelConfig, data, CheckpointError, str(path))


def _refuse_quantized(folder: Path, data: dict[str, Any]) -> None:
    for section in (data, data.get("text_config"), data.get("vision_config")):
        for key in ("quantization", "quantization_config"):  # MLX writes both, and transformers the second
            if isinstance(section, dict) and section.get(key):
                kind = "quantized MLX" if key == "quantization" else "quantized"
                raise CheckpointError(
                    f"{folder} holds a {kind} copy: its config.json has {key!r}. Use the original, {RELEASE_NAME} or "
                    "your fine-tune in bfloat16. To save memory, add --quantize int8"
                )


def _refuse_other_decoder(folder: Path, text: dict[str, Any]) -> None:
    """Not in `TextConfig`, whose fields are stored in artifacts and compared."""
    # The official code picks the decoder by `architectures`.
    for key, supported in (("architectures", ["Qwen2ForCausalLM"]), ("model_type", "qwen2")):
        if text.get(key) and text[key] != supported:
            raise CheckpointError(
                f"{folder} has another language model: its text_config.{key} is {text[key]!r:.60}, and only Qwen2 is "
                f"supported. Use {RELEASE_NAME} or a fine-tune of it"
            )
    if text.get("causal_attn"):
        raise CheckpointError(
            f"{folder} was trained with causal_attn, and la-neuron supports only bidirectional attention within a "
            "block of predicted tokens. Train with --causal_attn False"
        )
    if text.get("block_size", WINDOW) != WINDOW:
        raise CheckpointError(
            f"{folder} was trained with a block_size of {text['block_size']!r:.20}, and only {WINDOW} is supported. "
            f"Train with --block_size {WINDOW}: the official trainer's default is 4"
        )


def refuse_mlx(folder: Path, tensor_names: Iterable[str]) -> None:
    if any(name.startswith("vision_tower.") for name in tensor_names):
        raise CheckpointError(
            f"{folder} holds an MLX copy: its vision tensors are named vision_tower.*. "
            f"Use the original, {RELEASE_NAME} or the fine-tune that was converted"
        )


RELEASE = ModelConfig(
    vision_config=VisionConfig(
        hidden_size=1152,
        intermediate_size=4304,
        num_hidden_layers=27,
        num_attention_heads=16,
        patch_size=14,
        init_pos_emb_height=64,
        init_pos_emb_width=64,
        merge_kernel_size=(2, 2),
    ),
    text_config=TextConfig(
        hidden_size=2048,
        intermediate_size=11008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=2,
        vocab_size=152_681,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        block_size=6,
        eos_token_id=151_645,
        null_token_id=152_678,
        text_mask_token_id=151_676,
        tie_word_embeddings=True,
    ),
    preprocessor=ImageConfig(),
    image_token_index=151_665,
    box_start_token_id=151_668,
    box_end_token_id=151_669,
    ref_start_token_id=151_672,
    ref_end_token_id=151_673,
    coord_start_token_id=151_677,
    coord_end_token_id=152_677,
    none_token_id=4064,
)
