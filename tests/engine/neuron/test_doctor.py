import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from la_neuron import MissingPackageError, NumericalError, compile_model
from la_neuron.cli.tools import trial
from la_neuron.engine.backends.neuron import runtime, sdk
from tests.support.recorded import TINY


@pytest.fixture
def quick(host, monkeypatch, tmp_path):
    """Spares the child process that imports the SDK, and keeps what doctor leaves behind in `tmp_path`."""
    monkeypatch.setattr(sdk, "import_fault", lambda target: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_doctor_compiles_and_runs_the_demo_model(host, inf2_artifact, cli):
    status, out, _ = cli("doctor", inf2_artifact)
    assert status == 0, out
    assert "neuronx-distributed imports" in out and "the demo model ran at tp 2" in out


def test_doctor_gives_each_fault_its_fix(host, quick, inf2_artifact, cli):
    host.hold_first_chip()
    (host.root / "opt/aws/neuron/lib/libnccom.so.2").unlink()
    host.write("sys/module/neuron/version", "2.19.64.0")
    status, out, _ = cli("doctor", inf2_artifact, "--cores", "0-1")
    assert status == 1 and "self-test" not in out
    assert all(fix in out for fix in ("aws-neuronx-collectives", "Stop process 4242", "upgrade aws-neuronx-dkms"))
    host.install({"torch-neuronx": "1.0"})
    assert "placeholder" in cli("doctor")[1]


def break_sdk(host, code):
    (host.packages / "neuronx_distributed").mkdir()
    (host.packages / "neuronx_distributed" / "__init__.py").write_text(code)


@pytest.mark.parametrize(
    ("code", "cure"),
    [
        ("raise ModuleNotFoundError(\"No module named 'transformers.utils.fx'\")", "needs transformers 4.*<5'"),
        ("raise ImportError('libpython3.12.so.1.0: cannot open shared object file')", "apt-get install libpython3"),
        ("raise OSError('libnrt.so.1: cannot open shared object file')", "install_neuron.sh"),
        ("import nki", "kernel library.* nki==0.2.0"),
        ("raise AttributeError('module numpy has no attribute float_')", "float_.*'numpy<2.4'"),
        ("import os; os.kill(os.getpid(), 9)", "ended with status -9"),
    ],
)
def test_doctor_really_imports_the_sdk(host, cli, code, cure):
    break_sdk(host, code)
    status, out, _ = cli("doctor")
    assert status == 1 and re.search(f"FAIL  SDK import .*{cure}", out) and "self-test" not in out


def test_compile_finds_a_broken_sdk_before_it_reads_any_weights(host, monkeypatch, tmp_path):
    break_sdk(host, "from transformers.utils.fx_of_version_4 import HFTracer")
    monkeypatch.delitem(sys.modules, "neuronx_distributed", raising=False)
    monkeypatch.setattr("la_neuron.engine.compile.open_source", lambda *_: pytest.fail("the weights were read"))
    with pytest.raises(MissingPackageError, match="needs transformers 4"):
        compile_model(TINY, tmp_path / "model", "inf2")


def test_the_self_test_finds_an_error_that_comes_a_pass_late(host, quick, cli, monkeypatch):
    start, late = runtime.LoadedPart.start, []

    def start_late(self, graph, tensors):
        if late:
            raise late.pop()
        try:
            return start(self, graph, tensors)
        except NumericalError as error:
            late.append(error)
            for state in self.model.states:
                state.update({key: held.nan_to_num() for key, held in state.items()})
            return start(self, graph, {name: tensor.nan_to_num() for name, tensor in tensors.items()})

    monkeypatch.setattr(runtime.LoadedPart, "start", start_late)
    status, out, _ = cli("doctor")
    assert status == 1 and "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS=0" in out


def test_the_trial_needs_no_device_and_no_weights(compiler, host, quick, cli, tmp_path):
    host.remove_devices()
    (tmp_path / "few.toml").write_text("patches = 4\ncontext_rows = 12\ncache_length = 128\nanswer_tokens = 8")
    status, out, _ = cli("doctor", "--compile", "--buckets", tmp_path / "few.toml", "--tp", "8", "--dtype", "float32")
    assert status == 0 and "with 2 layers" in out and "were not timed" in out
    graphs = ["vision_p4", "token_b1_l128", "weight_layouts", "context_r12_l128", "window_b1_l128"]
    assert sorted(re.findall(r"^(\w+) +pass .* \d+$", out, re.MULTILINE)) == sorted(graphs)
    assert [path.name for path in tmp_path.iterdir()] == ["few.toml"]


def test_the_trial_reports_each_failure_and_times_the_rest(compiler, quick, inf2_artifact, cli, monkeypatch):
    monkeypatch.setattr(trial, "PROBE_SLOTS", (2, 4))
    compiler.complaint = lambda tag, *_: tag.startswith(("vision", "copy")) and "NCC_EBVF030"
    status, out, _ = cli("doctor", "--compile", inf2_artifact)
    assert status == 1 and "FAIL  vision_p1024" in out and "on the graph copy_l512" in out and "\n1 to fix" in out
    assert re.search(r"^window_b2_l512 +\d+\.\d\d$", out, re.MULTILINE) and "KV cache" in out
    assert "NCC_EBVF030" in Path(re.search(r"log: (.*)", out)[1]).read_text()
    assert os.environ["NEURON_RT_NUM_CORES"] == "2"


@pytest.mark.parametrize(
    ("copied", "verdict"),
    [
        (lambda graph: 0, "ok    KV cache +it is updated in place"),
        (lambda graph: 1, "it is copied when it is written"),
        (lambda graph: graph.length / trial.PROBE_LENGTH, "it is copied when it is read"),
    ],
)
def test_the_trial_tells_a_copied_cache_by_its_time(host, quick, inf2_artifact, cli, monkeypatch, copied, verdict):
    def timed(self, part, build):
        copying = 2 * trial.memory_per_core(build).cache / build.chip.bytes_per_second
        return {graph.name: 0.001 + copied(graph) * copying for graph in part.graphs}

    monkeypatch.setattr(trial.Trial, "_timed", timed)
    assert re.search(verdict, cli("doctor", "--compile", inf2_artifact, "--layers", "1")[1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--buckets", "small"], "doctor --compile"), (["--compile", "--target", "cpu"], "does not use")],
)
def test_doctor_refuses_flags_that_would_do_nothing(cli, flags, cause):
    status, _, errors = cli("doctor", *flags)
    assert status == 1 and cause in errors
