"""The same run on Ray Data, with one detector for each set of NeuronCores.

Workers read the files and draw. Only the driver writes the result file, so a lost worker costs no more than its chunk.
"""

import logging
import os
import pickle
import warnings
from collections.abc import Generator, Iterable
from importlib import import_module
from itertools import islice
from typing import Any

from la_neuron.artifact.store import Artifact
from la_neuron.backends.registry import Variant, holds_artifact, open_source, planned_variant, refuse_adapter
from la_neuron.checkpoint.source import PathLike
from la_neuron.datasets.result_file import Line
from la_neuron.datasets.resume import PendingFile
from la_neuron.datasets.runner import Runner, RunSpec, detect_files
from la_neuron.datasets.storage import absolute
from la_neuron.detector import NeuronDetector
from la_neuron.errors import DeviceError, LaNeuronError, LaNeuronWarning, SettingsError, require

NEURON_CORES = "neuron_cores"  # Ray counts them, and gives each worker its own in NEURON_RT_VISIBLE_CORES
LOCAL = "local"
LARGEST_CHUNK = 64  # files
CHUNKS_PER_WORKER = 4  # at least, so that the workers finish together
RETRIES_OF_A_CHUNK = 3  # a file that kills every worker must end the run, not hold it for ever
OBJECT_STORE_BYTES = 512 * 2**20  # it holds only names and lines
PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


class RayPool(Runner):
    """Give it to `detect_dataset` in place of a detector. Every node must see `model` and the files at the same paths.

    It joins the Ray that this process already has, or the cluster at `address`; otherwise it starts one on this
    machine for the run. Left out, `workers` is as many as the NeuronCores allow. `options` go to each detector.
    """

    def __init__(self, model: PathLike, workers: int | None = None, address: str | None = None, **options: Any) -> None:
        if workers is not None and workers < 1:
            raise SettingsError(f"workers should be at least 1, not {workers}")
        if "cores" in options:
            raise SettingsError("Ray gives each worker its NeuronCores, so leave cores out")
        self._model = _for_workers(model)
        if options.get("lora") is not None:
            options["lora"] = _for_workers(options["lora"])
        self._workers, self._options = workers, options
        self._address = address or os.environ.get("RAY_ADDRESS") or LOCAL
        manifest = Artifact(model).manifest if holds_artifact(model) else None
        if manifest is not None:
            refuse_adapter(model, options.get("lora"))
        on_neuron = manifest is not None and manifest.chip is not None
        self._cores_each = manifest.tensor_parallel if manifest and on_neuron else 0
        if workers is None and not on_neuron:
            raise SettingsError("this model does not run on NeuronCores, so say how many workers to start")

    def weights(self) -> str:
        return open_source(self._model, self._options.get("lora")).fingerprint

    def variant(self) -> Variant:
        return planned_variant(self._model, self._options)

    def start(self) -> None:
        if not holds_artifact(self._model):  # or each worker would choose the fastest on its own processor
            self._options["dtype"] = self.variant().dtype
        self._ray = require("ray", "ray", "Running on Ray")
        require("ray.data", "ray", "Running on Ray")

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        ray, is_ours = self._ray, not self._ray.is_initialized()
        try:
            if is_ours:
                self._connect()
            for row in self._dataset(job, files, count).iter_rows():
                for outcome in pickle.loads(row["outcomes"]):
                    if isinstance(outcome, LaNeuronError):
                        raise outcome
                    yield Line.from_dict(outcome, "a worker's line")
        except (ray.exceptions.RayError, ConnectionError) as cause:
            reason = str(cause).strip().splitlines()[-1:]
            raise DeviceError(f"Ray failed: {''.join(reason):.300}. Run the same command again to resume") from None
        finally:
            if is_ours:
                ray.shutdown()

    def _connect(self) -> None:
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self._address == LOCAL:
            start_private_ray(self._ray, num_cpus=max(self._workers or 1, os.cpu_count() or 1), **quiet)
        else:
            self._ray.init(self._address, **quiet)
        context = self._ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def _dataset(self, spec: RunSpec, files: Iterable[PendingFile], count: int) -> Any:
        workers = min(self._worker_count(), count)
        size, files = max(1, min(LARGEST_CHUNK, count // (workers * CHUNKS_PER_WORKER))), iter(files)
        chunks = [{"files": pickle.dumps(chunk)} for chunk in iter(lambda: list(islice(files, size)), [])]
        return self._ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
            _Worker,
            fn_constructor_args=(self._model, self._options, spec),
            compute=self._ray.data.ActorPoolStrategy(size=workers),
            num_cpus=0 if self._cores_each else 1,
            resources={NEURON_CORES: self._cores_each} if self._cores_each else {},
            max_restarts=-1,
            max_task_retries=RETRIES_OF_A_CHUNK,
        )

    def _worker_count(self) -> int:
        """Ray would wait for ever for workers that it has no room for."""
        resource, each = (NEURON_CORES, self._cores_each) if self._cores_each else ("CPU", 1)
        room = sum(int(node["Resources"].get(resource, 0) // each) for node in self._ray.nodes() if node["Alive"])
        if room < (self._workers or 1):
            raise DeviceError(
                f"Ray has room for {room} workers with {each} {resource} each, not {self._workers or 1}. "
                "Add nodes, or ask for fewer workers"
            )
        return self._workers or room


def _for_workers(location: PathLike) -> str:
    """A folder's full path, as a worker may start elsewhere. A hub id stays as it is."""
    return absolute(location) if os.path.isdir(absolute(location)) else os.fspath(location)  # noqa: PTH112


def start_private_ray(ray: Any, **options: Any) -> None:
    """A Ray on this machine's loopback that speaks to no other host."""
    constants, node = ray._private.ray_constants, import_module("ray._private.node").Node
    environment, before = os.environ.copy(), (constants.ENABLE_RAY_CLUSTER, node.start_api_server)
    # Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services where it
    # is. No setting stops that, and nothing here needs the server. These names are private, so Ray's version is capped.
    constants.ENABLE_RAY_CLUSTER, node.start_api_server = False, lambda *_, **__: None
    os.environ.update(PRIVATE_RAY)
    try:
        ray.init(LOCAL, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **options)
    finally:
        constants.ENABLE_RAY_CLUSTER, node.start_api_server = before
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


class _Worker:
    def __init__(self, model: str, options: dict[str, Any], spec: RunSpec) -> None:
        self._model, self._options, self._spec = model, options, spec
        self._detector: NeuronDetector | None = None
        warnings.simplefilter("ignore", LaNeuronWarning)  # they travel in the lines

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """A failure that stops the run is returned, after the lines before it: raised, it would lose its wording."""
        outcomes: list[Any] = []
        try:
            self._detector = self._detector or NeuronDetector.open(self._model, **self._options)
            for line in detect_files(self._detector, self._spec, pickle.loads(row["files"])):
                outcomes.append(line.to_dict())
        except LaNeuronError as error:
            outcomes.append(error)
        return {"outcomes": pickle.dumps(outcomes)}
