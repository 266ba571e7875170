"""The promises to users: programs keep working, and what was stored keeps opening."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from la_neuron import (
    ArtifactError,
    LaNeuronWarning,
    MissingPackageError,
    NeuronDetector,
    compile_model,
    export_results,
    pages,
    read_results,
)
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.profiles import load_profile
from tests.support.checkpoints import edit_json
from tests.support.interface import interface, pinned, shown
from tests.support.recorded import FIXTURES, SAMPLE, TINY

STORED = FIXTURES / "stored"


def test_nothing_public_is_lost_or_changed():
    assert sorted(pinned() - interface()) == []


def test_what_the_manual_shows_is_pinned():
    assert sorted(shown(interface()) - pinned()) == [], "run python -m tests.support.interface"


def test_nothing_is_pinned_that_the_manual_does_not_show():
    assert sorted(pinned() - shown(pinned())) == []


def probabilities(detector):
    result = detector.predict(
        SAMPLE, "Point to: circle.", generation_mode="slow", temperature=0, max_new_tokens=8, alternatives=0
    )
    return [token.probability for token in result.tokens]


@pytest.mark.filterwarnings("error:.*(graph|format)")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_cpu_artifact_runs_and_is_not_written_to(needs_xla, version):
    """Against its own weights in today's modules. The weights are random, and a few kilobytes."""
    stored = STORED / f"artifact-{version}-cpu"
    written = {path: path.stat().st_mtime_ns for path in [STORED, *STORED.rglob("*")]}
    assert probabilities(NeuronDetector(stored)) == pytest.approx(
        probabilities(NeuronDetector.from_checkpoint(stored, max_patches=64)), rel=1e-3
    )
    assert written == {path: path.stat().st_mtime_ns for path in [STORED, *STORED.rglob("*")]}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_neuron_artifact_compiles_again(needs_xla, tmp_path, version):
    """It has the same weights, in two shards. Its graphs are left out, as only the SDK could make real ones."""
    out = compile_model(STORED / f"artifact-{version}-inf2", tmp_path / "model", "cpu", progress=False)
    old, new = Artifact(STORED / "artifact-1-cpu"), Artifact(out)
    assert (new.fingerprint, new.manifest.build) == (old.fingerprint, old.manifest.build)
    assert all(np.array_equal(new.read(name).float(), old.read(name).float()) for name in old._shapes)


def test_reusing_graphs_of_format_1_makes_new_ones(needs_xla, tmp_path):
    """Even with a profile that is not quite theirs, as a shipped one may have changed since."""
    stored = STORED / "artifact-1-cpu"
    profile = Artifact(stored).manifest.buckets.model_copy(update={"context_rows": (128,)})
    with pytest.warns(LaNeuronWarning, match="earlier format"):
        out = compile_model(stored, tmp_path / "model", reuse_graphs=stored, buckets=profile, progress=False)
    assert probabilities(NeuronDetector(out)) == pytest.approx(probabilities(NeuronDetector(stored)), rel=1e-3)


def test_format_1_repeated_each_key_head_for_more_ranks_than_heads(monkeypatch):
    artifact, name = Artifact(STORED / "artifact-1-inf2"), "text.layers.0.self_attn.k_proj.weight"
    expected, (first, second) = artifact.read(name), artifact._shards(name)
    monkeypatch.setattr(artifact, "_shards", lambda _: [first, first, second, second])
    assert artifact.read(name).equal(expected)


def test_an_artifact_of_an_unknown_back_end_is_refused_and_can_be_rebuilt(needs_xla, tmp_path):
    later = shutil.copytree(STORED / "artifact-2-cpu", tmp_path / "later")
    edit_json(later / "manifest.json", lambda manifest: manifest.update(backend="native"))
    with pytest.raises(ArtifactError, match=r"no back end 'native'.*Upgrade"):
        NeuronDetector(later)
    assert Artifact(compile_model(later, tmp_path / "model", progress=False)).manifest.backend == "xla"


def test_a_stored_profile_compiles(needs_xla, tmp_path):
    out = compile_model(
        STORED / "artifact-1-cpu", tmp_path / "model", buckets=STORED / "profile-1.toml", progress=False
    )
    assert {"vision_p516.hlo", "token_b2_l1024.hlo"} <= {path.name for path in (out / "graphs").iterdir()}


def test_a_stored_profile_with_lookahead_opens():
    assert load_profile(STORED / "profile-2.toml").window_rows == (32, 64)


def test_a_stored_profile_opens():
    assert load_profile(STORED / "profile-1.toml").model_dump() == {
        "description": "Every key",
        "patches": (128, 256, 516),
        "context_rows": (32, 128),
        "cache_length": (1024,),
        "slots": 8,
        "batch": (4,),
        "window_rows": (12,),
        "token_batch": (2, 8),
        "answer_tokens": 300,
    }


@pytest.mark.parametrize("path", sorted(STORED.glob("results-*.jsonl")), ids=lambda path: path.name)
def test_a_stored_result_file_opens_whole(tmp_path, path):
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    again = [json.loads(json.dumps(line.to_dict())) for line in read_results(path)]
    assert [{key: new[key] for key in old} for old, new in zip(records, again, strict=True)] == records
    images = {(each["sha256"], each.get("page")) for each in records if "error" not in each}
    assert export_results(path, tmp_path / "boxes.csv") == len(images)


def test_stored_thresholds_still_drop_their_boxes(tmp_path):
    export_results(STORED / "results-1-region.jsonl", tmp_path / "kept.csv", thresholds=STORED / "thresholds-1.json")
    kept = (tmp_path / "kept.csv").read_text(encoding="utf-8")
    assert (kept.count("circle"), kept.count("square")) == (1, 1)


def test_the_light_parts_load_no_torch():
    program = (
        "import sys, la_neuron, la_neuron.client\n"
        "from la_neuron.cli.main import COMMANDS, build_parser\n"
        "build_parser(list(COMMANDS)).format_help()\n"
        "la_neuron.client.Client('http://127.0.0.1:1')\n"
        "assert len(la_neuron.parse_answer('<box><1><2></box>', (9, 9))) == 1\n"
        "print(sorted({'torch', 'transformers', 'boto3', 'fastapi', 'ray', 'av'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("package", "extra", "command"),
    [
        ("uvicorn", "serve", ["serve", TINY]),
        ("boto3", "sagemaker", ["sagemaker", "status", "finder"]),
        ("boto3", "s3", ["detect", TINY, "s3://bucket/a.png", "--labels", "circle"]),
        ("ray", "ray", ["detect", TINY, SAMPLE, "--labels", "circle", "--workers", "2"]),
    ],
)
def test_a_missing_extra_is_named(cli, monkeypatch, package, extra, command):
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    status, _, errors = cli(*command)
    assert status == 1 and f"la-neuron[{extra}]" in errors


def test_a_pdf_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(MissingPackageError, match=r"la-neuron\[media\]"):
        next(pages(b"%PDF-1.7"))
