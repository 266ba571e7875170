"""The real server over the scripted back end. What a request asks for decides what befalls its replica."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from la_neuron.core.settings import read_options
from la_neuron.engine.backends.neuron import device
from la_neuron.serving.app import serve
from la_neuron.serving.replicas import ReplicaPlacement

SLOTS = 4
CROWD = 300  # boxes


def load(folder):
    from tests.support.scripted import box, scripted

    def script(prompt, brightness):
        if "poison" in prompt:
            with (folder / "poisonings").open("a") as record:
                record.write("x")
            os._exit(1)
        if "hang" in prompt:
            time.sleep(3600)
        if "short circuit" in prompt:
            raise RuntimeError("status 1200")
        if "crowd" in prompt:
            return "<ref>crowd</ref>" + "".join(box(3 * at, 0, 3 * at + 100, 500) for at in range(CROWD))
        if "stray" in prompt:
            return f"<ref><780></ref>{box(0, 0, 90, 90)}{box(500, 0, 590, 90)}<ref>stray</ref>{box(0, 500, 400, 900)}"
        if "few" in prompt:
            return "<ref>few</ref>" + "".join(box(100 * at, 0, 100 * at + 50, 500) for at in range(4))
        return f"<ref>{prompt.rpartition(': ')[2].rstrip('.')}</ref>" + box(0, 0, round(1000 * brightness), 500)

    def before_pass(*_):
        time.sleep(0.1 if (folder / "slow").exists() else 0)

    while (folder / "loading").exists():
        time.sleep(0.02)
    return scripted(script, before_pass, slots=SLOTS)


if __name__ == "__main__":
    device.ROOT = Path(sys.argv[1])
    options = read_options({}, os.environ, in_container=False)
    serve(ReplicaPlacement([partial(load, Path(sys.argv[1]))] * (options.replicas or 1), loads_at_once=2), options)
