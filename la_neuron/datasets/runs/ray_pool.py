"""The same run on Ray, with one actor and its detector for each GPU or set of NeuronCores.

Workers read the files. Only the driver writes the results, so a lost worker costs no more than its chunks.
Chunks are made as workers ask for them. Ray Data would want them all first, which takes minutes for millions of files.
"""

import logging
import os
import secrets
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import groupby, islice
from textwrap import shorten
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import DeviceError, LaNeuronError, LaNeuronWarning, SettingsError, StorageError, require
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import AUTO
from la_neuron.core.storage.locations import absolute
from la_neuron.core.storage.s3 import s3_address
from la_neuron.core.validation import counted
from la_neuron.datasets.runs.drawings import draw_missing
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
RETRIES = 3  # of a chunk and of a worker: one that always fails must end the run, not hold it for ever
DYING_SECONDS = 2  # within which a worker notices that its node is gone
OBJECT_STORE_BYTES = 512 * 2**20  # it holds only names and lines
STOCK_PHRASES = ("The actor died unexpectedly before", "The actor never ran")
PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}


class RayPool(Runner):
    """Give it to `detect_dataset` in place of a detector. Every node must see `model` and the files, as it does in S3.

    It joins the Ray that this process already has, or the cluster at `address`; otherwise it starts one on this
    machine for the run. Left out, `workers` is as many as the NeuronCores or the GPUs allow. `options` go to each
    detector.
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
        self._ray = require("ray", "ray", "Running on Ray")
        self._weights_in_s3: str | None = None
        self._address = address or os.environ.get("RAY_ADDRESS") or LOCAL
        manifest = Artifact(model).manifest if holds_artifact(model) else None
        if manifest is not None:
            refuse_adapter(model, options.get("lora"))
        self._chose_device = manifest is None and options.get("device", AUTO) == AUTO
        if self._chose_device:
            options["device"] = "cuda" if self._has_gpus() else "cpu"
        self._planned = dict(options)  # `variant` fixes what they leave open, or each worker would choose its own
        self._resource, self._each = "CPU", 1
        if manifest and manifest.chip:
            self._resource, self._each = NEURON_CORES, manifest.tensor_parallel
        elif options.get("device") == "cuda":
            self._resource = "GPU"
        if workers is None and self._resource == "CPU":
            raise SettingsError("this model runs on CPUs, so say how many workers to start, with --workers N")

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
        """Ray and the workers last only as long as `lines`."""

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        if self._is_private() or not job.draw:
            yield from self._lines(job, files, count)
            return
        # A cluster's worker would draw on its own disk, which the user never sees.
        names: dict[str, str] = {}

        def named() -> Iterator[PendingFile]:
            for each in files:
                names[each.file.path] = each.name
                yield each

        with closing(self._lines(replace(job, draw=None), named(), count)) as lines:
            for _, of_file in groupby(lines, lambda line: line.origin.path):
                draw_missing(done := list(of_file), names.get, job.draw)
                yield from done

    def _lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        may_grow = not self._is_private()
        with self._connected(), closing(_Dispatcher(self._ray, self._start_worker)) as dispatcher:
            workers = min(self._worker_count(may_grow), count)
            size, files = max(1, min(LARGEST_CHUNK, count // (workers * CHUNKS_PER_WORKER))), iter(files)
            for outcome in dispatcher.outcomes(job, iter(lambda: list(islice(files, size)), []), workers):
                if isinstance(outcome, LaNeuronError):
                    raise outcome
                yield Line.from_dict(outcome, "a worker's line")

    def _is_private(self) -> bool:
        return self._address == LOCAL and not self._ray.is_initialized()

    def _has_gpus(self) -> bool:
        if self._is_private():
            import torch

            return torch.cuda.device_count() > 0
        with self._connected():
            return self._room("GPU", 1) > 0

    @contextmanager
    def _connected(self) -> Iterator[None]:
        ray, quiet = self._ray, {"logging_level": logging.ERROR, "log_to_driver": False}
        is_ours, driver = not ray.is_initialized(), ray._private.worker
        show = driver.print_to_stdstream

        def show_aside(batch: dict[str, Any], *more: Any, **options: Any) -> None:
            """Ray would report each repeated ping, and each loss, on standard output, where the results may be."""
            if not any(".ping failed" in line for line in batch["lines"]):
                show(batch | {"is_err": True}, *more, **options)

        try:
            driver.print_to_stdstream = show_aside
            if self._is_private():
                start_private_ray(ray, num_cpus=max(self._workers or 1, os.cpu_count() or 1), **quiet)
            elif is_ours:
                ray.init(self._address, **quiet)
            yield
        except getattr(ray.exceptions, "AuthenticationError", ()):  # an older Ray has no tokens
            raise DeviceError(
                f"the Ray cluster at {self._address} and this machine do not have the same token. Set RAY_AUTH_TOKEN "
                "to what `ray get-auth-token` prints on its head node, or RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise DeviceError(f"Ray failed: {_cause(error)}. Run the same command again to resume") from None
        finally:
            if is_ours:
                ray.shutdown()
            driver.print_to_stdstream = show

    def _start_worker(self) -> Any:
        needs: dict[str, dict[str, Any]] = {
            "CPU": {"num_cpus": 1},
            "GPU": {"num_cpus": 0, "num_gpus": 1},
            NEURON_CORES: {"num_cpus": 0, "resources": {NEURON_CORES: self._each}},
        }
        actor = self._ray.remote(max_restarts=RETRIES, **needs[self._resource])(_Worker)
        return actor.remote(self._model, self._planned, self._weights_in_s3)

    def _room(self, resource: str, each: int) -> int:
        return sum(int(node["Resources"].get(resource, 0) // each) for node in self._ray.nodes() if node["Alive"])

    def _worker_count(self, may_grow: bool) -> int:
        """A worker that Ray has no room for waits, which is what makes an autoscaler add a node."""
        resource, each = self._resource, self._each
        room = self._room(resource, each)
        if room < (self._workers or 1):
            shortage = f"Ray has room for {room} workers with {each} {resource} each, not {self._workers or 1}"
            if not may_grow and room and resource == "GPU" and self._chose_device:
                warnings.warn(f"{shortage}, so it starts only those", LaNeuronWarning, stacklevel=1)
                return room
            if not may_grow:
                raise DeviceError(f"{shortage}. Ask for fewer workers, or join a cluster with --ray ADDRESS")
            if self._workers is None:
                raise DeviceError(f"{shortage}. Add nodes, or give --workers N for an autoscaler to start them")
            message = (
                f"{shortage}. The others wait for the cluster to grow, which needs an autoscaler: see `ray status`"
            )
            warnings.warn(message, LaNeuronWarning, stacklevel=1)
        return self._workers or room


class _Dispatcher:
    """Ray restarts a lost worker, and repeats a ping until it is back.

    Chunks are repeated here, and go only to a worker that has answered since the last loss. Ray would repeat one on
    the same worker, which may be waiting for a node that never comes.
    """

    def __init__(self, ray: Any, start_worker: Callable[[], Any]) -> None:
        self._ray, self._start_worker = ray, start_worker
        self._workers: dict[Any, int] = {}  # each with the number of answers that had come when it was added
        self._answers = 0
        self._calls: dict[Any, tuple[Any, list[PendingFile], int]] = {}  # worker, chunk (none in a ping), its losses
        self._free: list[Any] = []  # a worker, once for each further chunk that it may hold

    def outcomes(self, spec: RunSpec, chunks: Iterator[list[PendingFile]], workers: int) -> Iterator[Any]:
        ray, shared_spec = self._ray, self._ray.put(spec)
        lost = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)
        for _ in range(workers):
            self._add_worker()
        waiting = [(chunk, 0) for chunk in islice(chunks, 1)]
        while waiting or any(chunk for _, chunk, _ in self._calls.values()):
            [call], _ = ray.wait(list(self._calls))
            worker, chunk, _ = self._calls[call]
            try:
                outcomes = ray.get(call) or []
                self._free.append(self._calls.pop(call)[0])
                self._answers += 1
            except lost as error:
                outcomes = []
                if chunk:
                    waiting += self._take_back(worker, error)
                else:
                    self._replace(self._calls.pop(call)[0], error)
            while self._free and waiting:
                worker, (chunk, losses) = self._free.pop(), waiting.pop()
                self._calls[worker.detect.remote(shared_spec, chunk)] = worker, chunk, losses
                waiting = waiting or [(chunk, 0) for chunk in islice(chunks, 1)]
            yield from outcomes

    def _add_worker(self) -> None:
        self._workers[worker := self._start_worker()] = self._answers
        self._ping([worker] * CHUNKS_IN_FLIGHT)

    def _ping(self, workers: list[Any]) -> None:
        self._calls |= {each.ping.options(max_task_retries=-1).remote(): (each, [], 0) for each in workers}

    def _take_back(self, worker: Any, error: Exception) -> list[tuple[list[PendingFile], int]]:
        """The loss counts against the chunk that it was running, and not against one that waited behind that."""
        calls = [call for call, (each, chunk, _) in self._calls.items() if each is worker and chunk]
        (chunk, losses), *behind = [self._calls.pop(call)[1:] for call in calls]
        if losses == RETRIES:
            where = f"{counted(len(chunk), 'file')}, starting with {chunk[0].file.image}"
            # Until Ray has learnt why a worker died, it speaks only of a closed socket.
            is_known = not isinstance(error, self._ray.exceptions.ActorUnavailableError)
            why = f"Ray says: {_cause(error)}" if is_known else "They crashed, ran out of memory or lost their nodes"
            raise DeviceError(f"{losses + 1} workers died on {where}. {why}") from None
        if losses:  # a lost node's workers die one by one, and each could take the chunk in its last moment
            time.sleep(DYING_SECONDS)
        self._ping([worker] * len(calls) + self._free)  # the idle ones may have been on the same node
        self._free = []
        return [*behind, (chunk, losses + 1)]

    def _replace(self, worker: Any, error: Exception) -> None:
        """Ray has given it up. That is only wear, as on spot instances, if the run has moved on in its lifetime."""
        if self._workers.get(worker) == self._answers:
            raise DeviceError(f"a worker cannot start. Ray says: {_cause(error)}") from None
        if self._workers.pop(worker, None) is not None:
            self._add_worker()

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker)


def _cause(error: Exception) -> str:
    """The last line that is neither an indented detail nor one of Ray's stock phrases."""
    lines = [line for line in str(error).splitlines() if line[:1].strip() and not line.startswith(STOCK_PHRASES)]
    return shorten(lines[-1] if lines else repr(error), 400).rstrip(".")


def _for_workers(location: PathLike) -> str:
    """A folder's full path, as a worker may start elsewhere. A hub id stays as it is."""
    if address := s3_address(location):
        return address
    return absolute(location) if os.path.isdir(absolute(location)) else os.fspath(location)  # noqa: PTH112


def start_private_ray(ray: Any, **options: Any) -> None:
    with on_loopback(ray):
        ray.init(LOCAL, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES, **options)


@contextmanager
def on_loopback(ray: Any) -> Iterator[None]:
    """Nodes that start in this block speak to no other host."""
    # Ray would write a token to the home folder, which may be read-only. Ours stays set, as Ray reads it only once.
    if not (os.environ.get("RAY_AUTH_TOKEN_PATH") or os.access(absolute("~/.ray/auth_token"), os.R_OK)):
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    constants, node = ray._private.ray_constants, import_module("ray._private.node").Node
    environment, before = os.environ.copy(), (constants.ENABLE_RAY_CLUSTER, node.start_api_server)
    if cores := os.environ.get(VISIBLE_CORES):  # Ray splits it at commas only, and would take 0-3 for one core
        os.environ[VISIBLE_CORES] = ",".join(map(str, parse_cores(cores)))
    # Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services where it
    # is. No setting stops that, and nothing here needs the server. These names are private, so Ray's version is capped.
    constants.ENABLE_RAY_CLUSTER, node.start_api_server = False, lambda *_, **__: None
    os.environ.update(PRIVATE_RAY)
    try:
        yield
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
