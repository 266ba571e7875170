"""The tokenizer that is built from a checkpoint's files, against the one that transformers builds."""

import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from la_neuron import CheckpointError
from la_neuron.engine.checkpoint.tokenizer import Tokenizer, read_tokenizer
from tests.support.checkpoints import edit_json
from tests.support.recorded import SHARED, TINY

PIECES = [
    *(
        "a",
        "The",
        "cat's",
        "I'LL",
        "12345",
        "3.14",
        "?!",
        "e\u0301",
        "\u212b",
        "猫",
        "고양이",
        "قطة",
        "\U0001f408\u200d",
    ),
    *("<box>", "</c>", "<7>", "<think>", "<tool_call>", " ", "   ", "\n", "\r\n\n", "\t", "\u00a0", "\x00"),
]


@pytest.mark.parametrize("folder", [TINY, SHARED / "release"], ids=["demo", "release"])
def test_the_ids_and_the_text_are_those_of_transformers(folder, tmp_path):
    if not folder.exists():
        pytest.skip("needs the release's tokenizer, which the project may not hold")
    files = shutil.copytree(folder, tmp_path / "files", ignore=shutil.ignore_patterns("config.json", "model.*"))
    theirs = AutoTokenizer.from_pretrained(files)
    theirs.save_pretrained(tmp_path / "saved")  # with a tokenizer.json, as a fine-tune has
    expected, draw = Tokenizer(theirs.backend_tokenizer.to_str()), random.Random(0)
    texts = ["".join(draw.choices(PIECES, k=draw.randint(1, 12))) for _ in range(2000)]
    for ours in map(read_tokenizer, (folder, tmp_path / "saved")):
        assert json.loads(ours.definition)["added_tokens"] == json.loads(expected.definition)["added_tokens"]
        assert [ours.encode(text) for text in texts] == [expected.encode(text) for text in texts]
        ids = range(len(theirs))
        assert ours.decode(ids) == expected.decode(ids)


def test_added_tokens_are_found_in_a_file_of_their_own(tmp_path):
    folder, added = shutil.copytree(TINY, tmp_path / "model"), {}
    edit_json(folder / "tokenizer_config.json", lambda config: added.update(config.pop("added_tokens_decoder")))
    (folder / "added_tokens.json").write_text(json.dumps({each["content"]: int(at) for at, each in added.items()}))
    assert read_tokenizer(folder).definition == read_tokenizer(TINY).definition


def test_added_tokens_that_would_get_other_ids_are_refused(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", lambda config: config["added_tokens_decoder"].pop("500"))
    with pytest.raises(CheckpointError, match="does not get its id, 501"):
        read_tokenizer(folder)


@pytest.mark.parametrize("kept", [0, 1, 60, -1])
def test_merges_that_break_off_at_the_end_of_a_line_are_refused(tmp_path, kept):
    merges = shutil.copytree(TINY, tmp_path / "model") / "merges.txt"
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(keepends=True)[:kept]))
    with pytest.raises(CheckpointError, match=r"merges\.txt is incomplete"):
        read_tokenizer(merges.parent)
