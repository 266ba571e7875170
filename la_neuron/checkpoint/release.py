"""The sizes of nvidia/LocateAnything-3B, so that its graphs can be planned with no download."""

from la_neuron.checkpoint.config import ImageConfig, ModelConfig, TextConfig, VisionConfig

RELEASE_NAME = "nvidia/LocateAnything-3B"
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
