"""la-neuron-client, in an environment that holds only what client/pyproject.toml asks for."""

import json
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from la_neuron import read_results
from tests.support.recorded import FIXTURES, ROOT, SAMPLE, TINY

tomllib = pytest.importorskip("tomllib")
FULL, LIGHT = (tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in (ROOT, ROOT / "client"))
ARTIFACT = FIXTURES / "stored" / "artifact-3-cpu"
CURE = "pip uninstall la-neuron-client"


def distributions(requirements):
    for each in map(Requirement, requirements):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            yield (found := metadata.distribution(each.name))
            yield from distributions(found.requires or [])


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """Runs that environment's Python. Its packages are links to those that are installed here."""
    folder = tmp_path_factory.mktemp("light")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    installed = {
        each.locate_file(file.parts[0]) for each in distributions(LIGHT["dependencies"]) for file in each.files
    }
    for path in {each for each in installed if each.name not in ("..", "__pycache__")} | {ROOT / "la_neuron"}:
        (packages / path.name).symlink_to(path)

    def run(*arguments):
        command = [folder / "bin" / "python", "-I", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_two_distributions_ask_for_the_same_versions():
    assert set(LIGHT["dependencies"]) < set(FULL["dependencies"])
    for extra, packages in LIGHT["optional-dependencies"].items():
        assert set(packages) - set(FULL["dependencies"]) == set(FULL["optional-dependencies"][extra])
    assert all(LIGHT[key] == FULL[key] for key in ("requires-python", "scripts"))


def test_it_runs_a_folder_through_a_server_and_scores_and_exports_it(light, server, eager, tmp_path):
    results, coco = tmp_path / "results.jsonl", tmp_path / "coco.json"
    commands = [
        ["detect", server.url, SAMPLE.parent, "--labels", "circle,square", "--out", results, "--draw", tmp_path / "d"],
        ["export", results, "--out", coco],
        ["export", results, "--out", tmp_path / "yolo", "--format", "yolo"],
        ["eval", results, "--truth", coco, "--report", tmp_path / "report.html", "--json"],
    ]
    for command in commands:
        status, said = light("-m", "la_neuron", *command)
        assert status == 0, said
    [line] = read_results(results)
    assert line.result.answer == eager.detect(SAMPLE, "circle,square").answer
    assert [json.loads(each)["f1"] for each in said.splitlines() if each.startswith("{")] == [1, 1, 1]


PROGRAM = f"""
import sys, la_neuron
from la_neuron import *
from la_neuron.cli.main import main

def refusal(load, *arguments):
    try:
        load(*arguments)
    except MissingPackageError as error:
        return str(error)

checkpoint, artifact, picture = sys.argv[1:]
for model in (checkpoint, artifact, "nvidia/LocateAnything-3B"):
    loads = [NeuronDetector.open, NeuronDetector.from_checkpoint, la_neuron.compat.LocateAnythingWorker]
    for said in [*(refusal(load, model) for load in loads), refusal(compile_model, model, "out")]:
        assert {CURE!r} in said
    for command in [
        ["detect", model, picture, "--labels", "a"],
        ["compile", model, "--out", "out"],
        ["tune", model, "64x64", "--labels", "a", "--out", "a.toml"],
        ["verify", artifact, model],
        ["serve", model],
        ["batch", "--model", model, "--image", picture, "--query", "a"],
        ["bench", model],
    ]:
        assert main(command) == 1
assert main(["demo"]) == main(["doctor"]) == 1
"""


def test_asked_to_load_a_model_it_says_what_to_install(light):
    status, said = light("-c", PROGRAM, TINY, ARTIFACT, SAMPLE)
    assert status == 0 and said.count(CURE) == said.count("error:") == 3 * 7 + 2, said


def test_a_file_that_needs_an_extra_names_the_clients_own(light, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.tif", compression="tiff_lzw")
    _, said = light("-c", "import sys, la_neuron; next(la_neuron.pages(sys.argv[1]))", tmp_path / "a.tif")
    assert "MissingPackageError" in said and "la-neuron-client[media]" in said


def test_importing_the_client_loads_nothing_of_the_engine():
    program = "import sys, la_neuron.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not [each for each in loaded if each.startswith(("la_neuron.engine", "la_neuron.datasets", "torch"))]
