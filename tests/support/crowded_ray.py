"""Five million files on a Ray that has no room for a worker at first, and never for all. It prints what it saw."""

import json
import threading
import time
from contextlib import closing
from itertools import islice

import ray

from la_neuron import RayPool, demo
from la_neuron.datasets.runs.ray_pool import start_private_ray
from la_neuron.datasets.runs.resume import PendingFile
from la_neuron.datasets.runs.runner import parse_run
from la_neuron.datasets.sources.listing import Listed

FILES, WORKERS, LINES = 5_000_000, 3, 1000
seen = {"listed": 0}


def files():
    for number in range(FILES):
        seen["listed"] += 1
        yield PendingFile(Listed(str(number), f"{demo.CHECKPOINT}/{number}.png"), str(number))


@ray.remote(num_cpus=1)
class Occupant:
    def ping(self):
        pass


def make_room(occupant):
    """As an autoscaler would, once the workers have been asked for."""
    while not seen["listed"]:
        time.sleep(0.02)
    ray.kill(occupant)


if __name__ == "__main__":
    start_private_ray(ray, num_cpus=1)
    occupant = Occupant.remote()
    ray.get(occupant.ping.remote())
    threading.Thread(target=make_room, args=(occupant,), daemon=True).start()
    pool = RayPool(demo.CHECKPOINT, WORKERS)
    pool.start()
    with closing(pool.lines(parse_run("detect", "circle", {}), files(), FILES)) as lines:
        seen["answered"] = len({line.origin.image for line in islice(lines, LINES)})
    occupant = Occupant.remote()
    ray.get(occupant.ping.remote())  # there is room only if the pool has left no worker behind
    ray.shutdown()
    print(json.dumps(seen))
