"""Text to token ids and back."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from la_neuron.checkpoint.files import refuse_lfs_pointer
from la_neuron.errors import CheckpointError


class Tokenizer:
    """Text never turns into a special token by its spelling: those are asked for by name."""

    def __init__(self, definition: str) -> None:
        self.definition = definition  # the contents of tokenizer.json
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)

    def special(self, spelling: str) -> int:
        token_id = self._tokenizer.token_to_id(spelling)
        if token_id is None:
            raise CheckpointError(f"the tokenizer has no token {spelling}, so it is not LocateAnything's")
        return token_id


def read_tokenizer(folder: Path) -> Tokenizer:
    """The release has no tokenizer.json, so transformers builds one from its vocabulary and merges."""
    names = ["tokenizer.json"] if (folder / "tokenizer.json").exists() else ["vocab.json", "merges.txt"]
    for name in [*names, "tokenizer_config.json"]:
        refuse_lfs_pointer(folder / name)

    from transformers import Qwen2TokenizerFast  # named, as AutoTokenizer would look for remote code

    try:
        built = Qwen2TokenizerFast.from_pretrained(folder, local_files_only=True)
        return Tokenizer(built.backend_tokenizer.to_str())
    except Exception as cause:  # transformers and tokenizers raise every kind, bare Exception included
        raise CheckpointError(f"the tokenizer files in {folder} are damaged: {cause}") from None
