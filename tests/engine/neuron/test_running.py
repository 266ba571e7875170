import os
import shutil
import sys

import pytest

from la_neuron import DeviceError, NeuronDetector, NumericalError
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron import device, sdk
from tests.support.checkpoints import spoil_weights
from tests.support.recorded import SAMPLE, SHAPES, TINY


def refusal(artifact, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(DeviceError) as error:
        patch.setattr(Artifact, "file", lambda *_: pytest.fail("a file was read before the checks"))
        NeuronDetector(artifact, **options)
    return str(error.value)


def test_loading_warms_every_graph_on_the_chosen_cores(host, inf2_artifact, monkeypatch):
    model_class, called = sdk.import_nxd().NxDModel, []
    forward = model_class.forward
    monkeypatch.setattr(model_class, "__call__", lambda *a, **k: called.append(k["model_name"]) or forward(*a, **k))
    host.hold_first_chip()
    detector = NeuronDetector(inf2_artifact, cores="2-3")
    assert os.environ["NEURON_RT_VISIBLE_CORES"] == "2-3"
    assert called == [graph.name for graph in detector.engine.backend.plan.graphs()]
    assert detector.detect(SAMPLE, SHAPES).labels == ["circle", "circle", "square", "diamond"]
    assert "already holds" in refusal(inf2_artifact, monkeypatch, cores="4-5")


def test_by_default_it_takes_only_the_cores_that_it_needs(host, inf2_artifact):
    NeuronDetector(inf2_artifact)
    assert os.environ["NEURON_RT_NUM_CORES"] == "2"


def test_mismatches_name_both_sides(host, inf2_artifact, monkeypatch):
    assert "cores 0-11" in refusal(inf2_artifact, monkeypatch, cores="12-13")
    assert "starting at the first core of a chip" in refusal(inf2_artifact, monkeypatch, cores=[1, 2])
    host.hold_first_chip()
    assert "0 of 2 are free. Stop process 4242" in refusal(inf2_artifact, monkeypatch, cores="0-1")
    host.write("sys/devices/virtual/dmi/id/product_name", "trn2.48xlarge")
    assert "compiled for inf2, and this machine is a trn2.48xlarge" in refusal(inf2_artifact, monkeypatch)
    host.install(sdk.SDKS["2.31.1"])
    assert "neuronx-cc 2.23.6484.0 (here: 2.26.6360.0)" in refusal(inf2_artifact, monkeypatch)


def test_with_no_device_it_never_falls_back(host, inf2_artifact, monkeypatch):
    host.remove_devices()
    assert "--device=/dev/neuron0" in refusal(inf2_artifact, monkeypatch)
    host.write("proc/devices", "")
    assert "aws-neuronx-dkms" in refusal(inf2_artifact, monkeypatch)
    host.write("sys/devices/virtual/dmi/id/product_name", "m7i.large")
    sys.path.remove(str(host.packages))
    message = refusal(inf2_artifact, monkeypatch)
    assert "no Neuron device" in message and "pip install" in message


def test_a_nan_on_the_device_fails_one_request_and_zeroes_every_rank(host, inf2_artifact):
    detector = NeuronDetector(inf2_artifact)
    expected = detector.detect(SAMPLE, SHAPES).token_ids
    states = detector.engine.backend.parts["text"].model.states
    key = next(key for key in states[1] if "value" in key)
    states[1][key] = states[1][key] * float("nan")
    with pytest.raises(NumericalError, match="NaN"):
        detector.detect(SAMPLE, SHAPES)
    assert detector.detect(SAMPLE, SHAPES).token_ids == expected


def test_any_other_status_is_a_dead_device(host, inf2_artifact, monkeypatch):
    detector = NeuronDetector(inf2_artifact)

    def time_out(*_, **__):
        raise RuntimeError("Failed to execute the model status=5 message=Timeout Exceeded")

    monkeypatch.setattr(sdk.import_nxd().NxDModel, "__call__", time_out)
    with pytest.raises(DeviceError, match="NEURON_RT_EXEC_TIMEOUT"):
        detector.detect(SAMPLE, SHAPES)


def test_verify_passes_and_then_finds_a_spoiled_layer(host, inf2_artifact, tmp_path, cli):
    status, out, _ = cli("verify", inf2_artifact, TINY)
    assert (status, out.split()[-1]) == (0, "PASSED")
    spoiled = shutil.copytree(inf2_artifact, tmp_path / "spoiled")
    spoil_weights(spoiled, "weights/text-rank1-000.safetensors", "rank1.text.layers.1.mlp.down_proj.weight")
    status, out, _ = cli("verify", spoiled, TINY)
    assert status == 1
    assert "layers.1.mlp.down_proj.weight" in out and "has a relative error" in out


@pytest.mark.parametrize(
    ("runtime", "given", "mode", "in_flight"),
    [("2.32.31.0", None, "async", "2"), ("2.30.51.0", "0", "ranked", "0"), ("2.33.10.0", None, "ranked", None)],
)
def test_passes_are_asynchronous_where_the_runtime_can(
    host, inf2_artifact, monkeypatch, runtime, given, mode, in_flight
):
    model_class, modes = sdk.import_nxd().NxDModel, set()
    forward = model_class.forward
    monkeypatch.setattr(model_class, "__call__", lambda *a, **k: modes.add(k["forward_mode"]) or forward(*a, **k))
    monkeypatch.setattr(device, "runtime_version", lambda: runtime)
    if given:
        monkeypatch.setenv(device.IN_FLIGHT, given)
    NeuronDetector(inf2_artifact)
    assert (modes, os.environ.get(device.IN_FLIGHT)) == ({mode}, in_flight)
