"""The same run on Ray, with one actor and its detector for each set of NeuronCores.

Workers read the files and draw. Only the driver writes the results, so a lost worker costs no more than its chunks.
Chunks are made as workers ask for them. Ray Data would want them all first, which takes minutes for millions of files.
"""

import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import DeviceError, LaNeuronError, LaNeuronWarning, SettingsError, StorageError, require
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import AUTO
from la_neuron.core.storage.locations import absolute
from la_neuron.core.storage.s3 import s3_address
from la_neuron.datasets.runs.resume import PendingFile
from la_neuron.datasets.runs.runner import Runner, RunSpec, detect_files
from la_neuron.datasets.saved.result_file import Line
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.neuron.device import VISIBLE_CORES, parse_cores
from la_neuron.engine.backends.registry import holds_artifact, open_source, plan_variant, refuse_adapter
from la_neuron.engine.checkpoint.source import PathLike
from la_neuron.engine.detector import ModelKeywords, NeuronDetector

NEURON_CORES = "neuron_cores"  # Ray counts them, and gives each worker its own in NEURON_RT_VISIBLE_CORES
LOCAL = "local"
LARGEST_CHUNK = 64  # files
CHUNKS_PER_WORKER = 4  # at least, so that the workers finish together
CHUNKS_IN_FLIGHT = 2  # for each worker, so that it need not wait for the driver
RETRIES = 3  # a file that kills every worker must end the run, not hold it for ever
OBJECT_STORE_BYTES = 512 * 2**20  # it holds only names and lines
PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


class RayPool(Runner):
    """Give it to `detect_dataset` in place of a detector. Every node must see `model` and the files, as it does in S3.

    It joins the Ray that this process already has, or the cluster at `address`; otherwise it starts one on this
    machine for the run. Left out, `workers` is as many as the NeuronCores allow, or with `device="cuda"` the GPUs.
    `options` go to each detector.
    """

    def __init__(
        self, model: PathLike, workers: int | None = None, address: str | None = None, **options: Unpack[ModelKeywords]
    ) -> None:
        if workers is not None and workers < 1:
            raise SettingsError(f"workers should be at least 1, not {workers}")
        if "cores" in options:
            raise SettingsError("Ray gives each worker its NeuronCores, so leave cores out")
        self._model = _for_workers(model)
        if (lora := options.get("lora")) is not None:
            options["lora"] = _for_workers(lora)
        self._workers, self._options = workers, options
        self._planned = dict(options)  # `variant` fixes what they leave open, or each worker would choose its own
        self._weights_in_s3: str | None = None
        self._address = address or os.environ.get("RAY_ADDRESS") or LOCAL
        manifest = Artifact(model).manifest if holds_artifact(model) else None
        if manifest is not None:
            refuse_adapter(model, options.get("lora"))
        if manifest is None and options.get("device", AUTO) == AUTO:  # the driver cannot see the workers' cards
            options["device"] = "cpu"
        self._resource, self._each = "CPU", 1
        if manifest and manifest.chip:
            self._resource, self._each = NEURON_CORES, manifest.tensor_parallel
        elif options.get("device") == "cuda":
            self._resource = "GPU"
        if workers is None and self._resource == "CPU":
            raise SettingsError(
                "this model runs on CPUs, so say how many workers to start, with --workers N. For one on each GPU, "
                "give --device cuda"
            )

    def weights(self) -> str:
        lora = self._options.get("lora")
        fingerprint = open_source(self._model, lora).fingerprint
        if s3_address(self._model) or s3_address(lora or ""):  # a worker that joins hours later fetches them anew
            self._weights_in_s3 = fingerprint
        return fingerprint

    def variant(self, recorded: Variant | None = None) -> Variant:
        variant, self._planned = plan_variant(self._model, self._options, recorded, is_here=False)
        return variant

    def start(self) -> None:
        self._ray = require("ray", "ray", "Running on Ray")

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        ray, is_ours = self._ray, not self._ray.is_initialized()
        try:
            if is_ours:
                self._connect()
            workers = min(self._worker_count(may_grow=not is_ours or self._address != LOCAL), count)
            size, files = max(1, min(LARGEST_CHUNK, count // (workers * CHUNKS_PER_WORKER))), iter(files)
            chunks = map(_Chunk, iter(lambda: list(islice(files, size)), []))
            with closing(_Dispatcher(ray, self._start_worker)) as dispatcher:
                for outcome in dispatcher.outcomes(job, chunks, workers):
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

    def _start_worker(self) -> Any:
        needs: dict[str, dict[str, Any]] = {
            "CPU": {"num_cpus": 1},
            "GPU": {"num_cpus": 0, "num_gpus": 1},
            NEURON_CORES: {"num_cpus": 0, "resources": {NEURON_CORES: self._each}},
        }
        return self._ray.remote(**needs[self._resource])(_Worker).remote(
            self._model, self._planned, self._weights_in_s3
        )

    def _worker_count(self, may_grow: bool) -> int:
        """A worker that Ray has no room for waits, which is what makes an autoscaler add a node."""
        resource, each = self._resource, self._each
        room = sum(int(node["Resources"].get(resource, 0) // each) for node in self._ray.nodes() if node["Alive"])
        if room < (self._workers or 1):
            shortage = f"Ray has room for {room} workers with {each} {resource} each, not {self._workers or 1}"
            if not may_grow:
                raise DeviceError(f"{shortage}. Ask for fewer workers, or join a cluster with --ray ADDRESS")
            if self._workers is None:
                raise DeviceError(f"{shortage}. Add nodes, or give --workers N for an autoscaler to start them")
            message = (
                f"{shortage}. The others wait for the cluster to grow, which needs an autoscaler: see `ray status`"
            )
            warnings.warn(message, LaNeuronWarning, stacklevel=1)
        return self._workers or room


@dataclass
class _Chunk:
    files: list[PendingFile]
    losses: int = 0


class _Dispatcher:
    """Only a worker that has answered gets a chunk, so no chunk waits for a node that may never come."""

    def __init__(self, ray: Any, start_worker: Callable[[], Any]) -> None:
        self._ray, self._start_worker = ray, start_worker
        self._calls: dict[Any, tuple[Any, _Chunk | None]] = {}  # each one's worker and chunk; a ping has none
        self._free: list[Any] = []  # a worker, once for each further chunk that it may hold
        self._waiting: list[_Chunk] = []
        self._failed_starts = 0  # since any worker last answered

    def outcomes(self, spec: RunSpec, chunks: Iterator[_Chunk], workers: int) -> Iterator[Any]:
        ray, shared_spec = self._ray, self._ray.put(spec)
        for _ in range(workers):
            self._add_worker()
        self._waiting += islice(chunks, 1)
        while self._waiting or any(chunk for _, chunk in self._calls.values()):
            [call], _ = ray.wait(list(self._calls))
            try:
                outcomes = ray.get(call) or []
                self._free.append(self._calls.pop(call)[0])
                self._failed_starts = 0
            except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError):
                outcomes = []
                worker, chunk = self._calls[call]
                self._failed_starts += chunk is None
                if max(self._failed_starts, self._retire(worker)) > RETRIES:
                    raise
                self._add_worker()
            while self._free and self._waiting:
                worker, chunk = self._free.pop(), self._waiting.pop()
                self._calls[worker.detect.remote(shared_spec, chunk.files)] = worker, chunk
                self._waiting = self._waiting or list(islice(chunks, 1))
            yield from outcomes

    def _add_worker(self) -> None:
        worker = self._start_worker()
        self._calls |= {worker.ping.remote(): (worker, None) for _ in range(CHUNKS_IN_FLIGHT)}

    def _retire(self, worker: Any) -> int:
        """Puts its chunks back, and returns the most workers that one of them has now lost."""
        self._ray.kill(worker)
        self._free = [each for each in self._free if each is not worker]
        calls = [call for call, (each, _) in self._calls.items() if each is worker]
        held = [chunk for _, chunk in map(self._calls.pop, calls) if chunk]
        for chunk in held:
            chunk.losses += 1
        self._waiting += held
        return max((chunk.losses for chunk in held), default=0)

    def close(self) -> None:
        for worker in {*self._free, *(worker for worker, _ in self._calls.values())}:
            self._ray.kill(worker)


def _for_workers(location: PathLike) -> str:
    """A folder's full path, as a worker may start elsewhere. A hub id stays as it is."""
    if address := s3_address(location):
        return address
    return absolute(location) if os.path.isdir(absolute(location)) else os.fspath(location)  # noqa: PTH112


def start_private_ray(ray: Any, **options: Any) -> None:
    """A Ray on this machine's loopback that speaks to no other host."""
    constants, node = ray._private.ray_constants, import_module("ray._private.node").Node
    environment, before = os.environ.copy(), (constants.ENABLE_RAY_CLUSTER, node.start_api_server)
    if cores := os.environ.get(VISIBLE_CORES):  # Ray splits it at commas only, and would take 0-3 for one core
        os.environ[VISIBLE_CORES] = ",".join(map(str, parse_cores(cores)))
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
    def __init__(self, model: str, options: dict[str, Any], weights: str | None = None) -> None:
        """`weights` is the fingerprint that the run's lines will carry, if the model is to be checked against it."""
        self._model, self._options, self._weights = model, options, weights
        self._detector: NeuronDetector | None = None
        warnings.simplefilter("ignore", LaNeuronWarning)  # they travel in the lines

    def ping(self) -> None:
        """Returns once Ray has found the worker a node."""

    def detect(self, spec: RunSpec, files: list[PendingFile]) -> list[Any]:
        """A failure that stops the run is returned, after the lines before it: raised, it would lose its wording."""
        outcomes: list[Any] = []
        try:
            self._detector = self._detector or NeuronDetector.open(self._model, **self._options)
            if self._weights and self._weights != self._detector.engine.backend.source.fingerprint:
                raise StorageError(
                    f"the weights of {self._model} were replaced during the run. Put them back to resume"
                )
            for line in detect_files(self._detector, spec, files):
                outcomes.append(line.to_dict())
        except LaNeuronError as error:
            outcomes.append(error)
        return outcomes
