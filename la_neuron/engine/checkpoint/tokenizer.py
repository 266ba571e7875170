"""Qwen2's byte-level BPE tokenizer, built from a checkpoint's files."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from la_neuron.core.errors import CheckpointError, require_engine
from la_neuron.core.validation import read_json_object
from la_neuron.engine.checkpoint.tensors import refuse_lfs_pointer

# Where Qwen2 cuts text before it merges bytes.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_TOKENS = 256
TEXTS_REMEMBERED = 128  # every prompt of a run has the same template and labels


class Tokenizer:
    """Text never turns into a special token by its spelling: those are asked for by name."""

    def __init__(self, definition: str) -> None:
        require_engine()
        import tokenizers

        self.definition = definition  # the contents of tokenizer.json
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        self._encoded = lru_cache(TEXTS_REMEMBERED)(lambda text: encode(text).ids)

    def encode(self, text: str) -> list[int]:
        return list(self._encoded(text))

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)

    def special(self, spelling: str) -> int:
        token_id = self._tokenizer.token_to_id(spelling)
        if token_id is None:
            raise CheckpointError(
                f"the tokenizer has no token {spelling}, so it is not LocateAnything's. Copy the tokenizer files from "
                "the original checkpoint"
            )
        return token_id


def read_tokenizer(folder: Path) -> Tokenizer:
    """The release has a vocabulary and merges, and a fine-tune may have a tokenizer.json in their place."""
    require_engine()
    import tokenizers
    from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

    whole, parts = folder / "tokenizer.json", [folder / "vocab.json", folder / "merges.txt"]
    for path in [*([whole] if whole.exists() else parts), folder / "tokenizer_config.json"]:
        refuse_lfs_pointer(path)
    added = read_json_object(folder / "tokenizer_config.json", CheckpointError).get("added_tokens_decoder", {})
    if not added and (listed := folder / "added_tokens.json").exists():  # transformers 5 leaves them out of the config
        ids = read_json_object(listed, CheckpointError)
        added = {token_id: {"content": text, "special": True} for text, token_id in ids.items()}
    try:
        if whole.exists():
            built = tokenizers.Tokenizer.from_file(str(whole))
        else:
            built = tokenizers.Tokenizer(models.BPE.from_file(*map(str, parts)))
            # Each merge makes one token. Without some, it would load, and cut words into other tokens.
            unmerged = BYTE_TOKENS + sum(built.token_to_id(each["content"]) is not None for each in added.values())
            merges = parts[1].read_bytes().splitlines()
            if unmerged + sum(not each.startswith(b"#version") for each in merges) < built.get_vocab_size():
                raise ValueError("merges.txt is incomplete")
            built.normalizer, built.decoder = normalizers.NFC(), decoders.ByteLevel()
            words = pre_tokenizers.Split(Regex(WORDS), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            built.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        built.add_tokens([AddedToken(**added[token_id]) for token_id in sorted(added, key=int)])
        for token_id, token in added.items():
            if built.token_to_id(token["content"]) != int(token_id):
                raise ValueError(f"{token['content']} does not get its id, {token_id}")
    except Exception as cause:  # tokenizers raises bare Exception
        raise CheckpointError(
            f"the tokenizer files in {folder} are damaged ({cause}). Download or copy them again"
        ) from None
    return Tokenizer(built.to_str())
