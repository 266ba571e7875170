import gc
import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",  # so that the device `auto` means the same on every machine
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",  # the demo model's products are too small to share out
)

from la_neuron import NeuronDetector, compile_model
from la_neuron.cli.main import main
from la_neuron.client import client
from la_neuron.core.results import segmenting
from tests.support import speed
from tests.support.account import mocked_account
from tests.support.camera import running_camera
from tests.support.folders import grey_reader
from tests.support.front import front_of
from tests.support.recorded import SHARED, TINY
from tests.support.running import started
from tests.support.sam import DarkSam

# What `make quick` leaves out: tests that compile graphs or start servers, beside those that are marked by hand.
SLOW_FIXTURES = {"needs_xla", "thin_twin", "server", "account", "killed", "browser"}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    speed.prepare_graphs_quickly()


def pytest_xdist_make_scheduler(config, log):
    return speed.Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_collection_modifyitems(items):
    for item in items:
        is_compiled = hasattr(item, "callspec") and item.callspec.params.get("detector") == "compiled"
        if is_compiled or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def shared_service_models():
    with speed.shared_service_models():
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """What outlives a file's tests is mostly imported modules, which each full collection would walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def eager():
    with NeuronDetector.from_checkpoint(TINY) as detector:
        yield detector


@pytest.fixture
def sam(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(segmenting, "load_sam", (stand_in := DarkSam()).load)
    return stand_in


@pytest.fixture(scope="module")
def reader():
    with grey_reader() as detector:
        yield detector


@pytest.fixture(scope="session")
def needs_xla():
    if find_spec("torch_xla") is None:
        pytest.skip("torch-xla has no wheel for this platform")


@pytest.fixture(scope="session")
def artifact(needs_xla, tmp_path_factory):
    """The demo profile. Its graphs take over a minute to prepare, once in each process."""
    speed.check_user("artifact")
    return compile_model(TINY, tmp_path_factory.mktemp("compiled") / "demo", progress=False)


@pytest.fixture(scope="session")
def compiled(artifact):
    with speed.optimised_graphs():
        detector = NeuronDetector(artifact)
    with detector:
        yield detector


@pytest.fixture(params=["eager", "compiled"])
def detector(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def thin_twin(tmp_path_factory):
    """The release's widths, vocabulary and tokenizer, computing what the demo model does."""
    speed.check_user("thin_twin")
    widen = SHARED / "tools" / "widen.py"
    if not widen.exists():
        pytest.skip("needs the release's config and tokenizer, which the project may not hold")
    out = tmp_path_factory.mktemp("twin")
    subprocess.run([sys.executable, widen, out, "--layers", "3", "--vision-layers", "2"], check=True)
    yield out
    for weights in out.glob("*.safetensors"):
        weights.unlink()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on the PATH: apt-get install chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def cli(capsys):
    """Runs `la-neuron` in this process, and returns its exit status, output and errors."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def s3_server():
    """boto3's S3 resource on a moto server, which la_neuron and child processes reach too."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        yield boto3.Session().resource("s3")
    server.stop()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The demo checkpoint, run eagerly, so its answers are those of the `eager` detector."""
    with started(tmp_path_factory.mktemp("server"), "la_neuron", "serve", TINY) as running:
        yield running.ready()


@pytest.fixture
def front(server, monkeypatch):
    """SageMaker, for every call that a client makes."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
    with front_of(server, monkeypatch) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", running.url)
        yield running


@pytest.fixture
def account(monkeypatch):
    """It fails the test if any request breaks the service's model, or is missing from the documented policy."""
    with mocked_account(monkeypatch) as mocked:
        yield mocked


@pytest.fixture
def camera():
    with running_camera() as running:
        yield running


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
