"""Jobs on real Ray nodes on loopback, with light stand-ins for the detectors. It prints how each one ended."""

import json
import os
import sys
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import ray
from PIL import Image
from ray.cluster_utils import Cluster

from la_neuron import DeviceError, RayPool, Result, demo, detect_dataset
from la_neuron.datasets.runs import ray_pool
from la_neuron.datasets.saved.result_file import Line, Origin

FILES, LARGE = 64, 6
# A dead node is noticed in about three seconds, and not in fifteen.
HASTE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 5}
NODE = {"include_dashboard": False, "dashboard_agent_listen_port": 0}


@contextmanager
def cluster_on_loopback(**head):
    """Add nodes from the main thread, as a node dies with the thread that added it."""
    with ray_pool.on_loopback(ray):
        cluster = Cluster(initialize_head=True, head_node_args=NODE | head)
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def run(cluster, folder, on_start=lambda: None, on_file=lambda number: None, on_line=None, draw=None, **options):
    """Each line's file, device and visible cards, or the error."""

    class StandIn:
        def __init__(self, model, options, weights):
            self.seen = {"seen": [options["device"], os.environ.get("CUDA_VISIBLE_DEVICES") or None]}
            on_start()

        def ping(self):
            pass

        def detect(self, spec, files):
            for each in files:
                on_file(int(Path(each.name).stem))
            origins = [Origin(image=each.name, path=each.file.path) for each in files]
            return [Line(each, Result([], (8, 8)), self.seen).to_dict() for each in origins]

    ray_pool._Worker, out = StandIn, folder / "r.jsonl"
    out.unlink(missing_ok=True)
    try:
        pool = RayPool(demo.CHECKPOINT, address=cluster.address, **options)
        detect_dataset(pool, folder / "files.txt", "cat", out=out, on_line=on_line, draw=draw)
    except DeviceError as error:
        return str(error)
    return sorted([int(Path(each["image"]).stem), *each["seen"]] for each in map(json.loads, out.open()))


def lose_a_node(cluster, folder, after):
    """The large node's workers all start, and do only the first so many files. Then the head has room for one."""
    ray.get((occupant := ray.util.placement_group([{"CPU": 1}])).ready())
    large, lines = cluster.add_node(num_cpus=LARGE, **NODE), []
    (started := folder / f"started-{after}").mkdir()

    def hold(number):
        while (count := len(list(started.iterdir()))) < LARGE or (number >= after and count == LARGE):
            time.sleep(0.02)

    def kill(line):
        lines.append(line)
        if len(lines) == after:
            cluster.remove_node(large, allow_graceful=False)
            ray.util.remove_placement_group(occupant)

    return run(cluster, folder, lambda: (started / str(os.getpid())).touch(), hold, kill, workers=16, device="cpu")


def lack_a_library():
    raise ImportError("libnrt.so.1 is missing")


if __name__ == "__main__":
    folder, ends = Path(sys.argv[1]), {}
    for number in range(FILES):
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    (folder / "files.txt").write_text("".join(f"{number}.png\n" for number in range(FILES)))
    with cluster_on_loopback(num_cpus=1, num_gpus=1, _system_config=HASTE) as cluster:
        ends["GPU"] = run(cluster, folder, draw=folder / "drawn")  # the stand-ins draw nothing
        ends["drawings"] = len(list(folder.glob("drawn/*.jpg")))
        with redirect_stdout(StringIO()):  # between two jobs, this script's own Ray prints its reports
            with patch.dict(os.environ, RAY_timeout_ms_task_wait_for_death_info="0"):  # calls to the dead fail at once
                ray.init(cluster.address)
            ends["midway"] = lose_a_node(cluster, folder, FILES // 2)
            ends["last chunk"] = lose_a_node(cluster, folder, FILES - 1)
            ray.shutdown()
        ends["no start"] = run(cluster, folder, on_start=lack_a_library)
        ends["deadly file"] = run(cluster, folder, on_file=lambda number: number == 20 and os._exit(1))
    print(json.dumps(ends))
