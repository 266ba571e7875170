"""Whatever a parser is given, only a clear `LaNeuronError` comes out. Each runs with capped time and memory."""

import base64
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from la_neuron import LaNeuronError, Result, export_results, parse_answer, read_results, score_predictions
from la_neuron.core.images.pages import open_pages
from la_neuron.core.queries.tasks import parse_query
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import Paging
from la_neuron.datasets.runs.growth import Run
from la_neuron.datasets.runs.resume import ResumeIndex, drop_outdated, resume
from la_neuron.datasets.saved.index import temporary_database
from la_neuron.datasets.saved.result_file import open_result_file
from la_neuron.datasets.sources.listing import list_files
from la_neuron.datasets.sources.shards import Shard
from la_neuron.engine.artifact.options import memory_per_core
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.graphs import GraphPlan
from la_neuron.engine.profiles import load_profile
from la_neuron.serving.requests import parse_lines, parse_request, read_body
from tests.support.media import greys
from tests.support.mutations import mutations
from tests.support.recorded import FIXTURES, GENERATIONS, SAMPLE, TINY
from tests.support.running import saved

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
SECONDS_A_CASE, SPARE_MEMORY = 10, 2**30
PYTHONS_OWN_WORDS = re.compile(r"Traceback|NoneType|object (has|is|at)|<class |pydantic|\w+Error\(")
STORED = FIXTURES / "stored"


def use_artifact(path):
    artifact = Artifact(path.parent)
    return artifact.files(), artifact.tokenizer, memory_per_core(artifact.manifest), artifact.read("text.norm.weight")


def use_results(path):
    return [repr(line.result) for line in read_results(path)], export_results(path, path.with_suffix(".csv"))


def resume_from(path):
    variant = Variant(layers=(1, 1), dtype="float32", quantize=None, max_patches=4)
    run = Run(next(read_results(STORED / "results-1.jsonl")).origin.run, variant, None)
    with temporary_database() as database, open_result_file(str(path)) as output:
        index = ResumeIndex(database, Shard(), None)
        index.add_input(((file, 0) for file in list_files(str(SAMPLE))), keep_order=False, is_sorted=False)
        resume(output, index, run, progress=False)
        drop_outdated(output, index, Paging())


def read_labels(path):
    return parse_query("detect", path)


def read_pages(path):
    with open_pages(path, Paging(), path.name) as pages:
        return [page.picture(path.name).upright for page in pages]


IMAGE = base64.b64encode(b"not read here").decode()
BODY = {
    "image": IMAGE,
    "queries": [{"labels": {"a": "b"}, "tile": 99}, {"box": [1, 2, 3, 4]}, {"prompt": "c"}],
    "id": 1,
}
HUGGING_FACE = {"inputs": IMAGE, "parameters": {"candidate_labels": ["a"], "top_k": 1}}
PREDICTION = {"image_path": "a", "dataset_name": "b", "task_name": "c", "gt": {"d": [[1, 2, 3, 4]]}}
RESULTS = (STORED / "results-1.jsonl").read_bytes()
# The file's name; its sound contents, or the folder that holds it; and what reads it.
TARGETS = {
    "answer": ("a", GENERATIONS[9]["answer"].encode(), lambda at: parse_answer(at.read_text("latin-1"), (9, 9))),
    "profile": ("a.toml", (STORED / "profile-1.toml").read_bytes(), lambda at: GraphPlan(load_profile(at)).graphs()),
    "artifact manifest": ("manifest.json", STORED / "artifact-1-cpu", use_artifact),
    "checkpoint config": ("config.json", TINY, lambda at: Checkpoint(at.parent)),
    "preprocessor config": ("preprocessor_config.json", TINY, lambda at: Checkpoint(at.parent)),
    "request": (
        "a",
        json.dumps(BODY).encode(),
        lambda at: parse_request(read_body(at.read_bytes(), "application/json")),
    ),
    "request lines": (
        "a",
        json.dumps(HUGGING_FACE).encode(),
        lambda at: parse_request(read_body(at.read_bytes(), "")) and parse_lines(at.read_bytes()),
    ),
    "query string": ("a", b"labels=a,b&top_k=3", lambda at: parse_request(read_body(b"x", ""), at.read_bytes())),
    "text manifest": ("a.txt", b"a.png\n# b\nc/d.jpg\n", lambda at: list(list_files(str(at)))),
    "table manifest": ("a.csv", b'id,image\n1,a.png\n2,"b, c.png"\n', lambda at: list(list_files(str(at)))),
    "JSON manifest": ("a.jsonl", b'{"image": "a.png"}\n{"path": "b.png"}\n', lambda at: list(list_files(str(at)))),
    "text labels": ("a.txt", b"0: cat\n1: barn owl\n", read_labels),
    "table labels": ("a.csv", b'id,name\n0,cat\n1,"owl, barn"\n', read_labels),
    "JSON labels": ("a.json", b'{"categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "owl"}]}', read_labels),
    "YAML labels": ("a.yaml", b"nc: 2\nnames:\n  0: cat\n  1: owl\n", read_labels),
    **{
        kind: (f"a.{kind.lower()}", saved(greys(2)[1], kind), read_pages)
        for kind in ("PNG", "JPEG", "WEBP", "TIFF", "PDF")
    },
    "result": ("a", RESULTS.splitlines()[0], lambda at: Result.from_json(at.read_bytes()).to_json()),
    "result file": ("a.jsonl", RESULTS, use_results),
    "resume file": ("a.jsonl", RESULTS, resume_from),
    "predictions": (
        "a.jsonl",
        json.dumps(PREDICTION | {"extracted_predictions": PREDICTION["gt"]}).encode(),
        score_predictions,
    ),
}


def fuzz(target, folder):
    name, sound, read = TARGETS[target]
    if not isinstance(sound, bytes):
        shutil.copytree(sound, folder, dirs_exist_ok=True)
        sound = json.dumps(json.loads((folder / name).read_bytes())).encode()
    warnings.simplefilter("ignore")
    (folder / name).write_bytes(sound)
    read(folder / name)  # before the cap, which its imports would pass
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_MEMORY, resource.RLIM_INFINITY))
    outcomes = Counter()
    for damaged in mutations(sound, ROUNDS, seed=target):
        (folder / name).write_bytes(damaged)  # if this fails, the file is left to look at
        signal.alarm(SECONDS_A_CASE)
        try:
            read(folder / name)
            outcomes["read"] += 1
        except LaNeuronError as error:
            assert 20 <= len(str(error)) <= 1200 and not PYTHONS_OWN_WORDS.search(str(error)), str(error)
            outcomes["refused"] += 1
    signal.alarm(0)
    return outcomes


@pytest.mark.parametrize("target", TARGETS)
def test_only_our_errors_come_out(target, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # each target has a new process, but the imports are done once
    with ProcessPoolExecutor(1, context) as process:
        outcomes = process.submit(fuzz, target, tmp_path).result()
    assert outcomes.total() == ROUNDS and outcomes["read"] and (outcomes["refused"] or target == "answer")
