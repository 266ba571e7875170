import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from la_neuron import RayPool, SettingsError, demo
from tests.support.folders import read_records

PICTURES = sorted((Path(__file__).parent / "fixtures" / "images").glob("0*.png"))
COPIES = 6
PATIENCE_SECONDS = 600


def workers_of(run):
    workers = []
    for child in psutil.Process(run.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [child] if "MapWorker" in " ".join(child.cmdline()) else []
    return workers


def test_two_workers_give_a_single_detectors_boxes_and_survive_the_loss_of_one(eager, tmp_path):
    data, out = tmp_path / "data", tmp_path / "r.jsonl"
    for copy in range(COPIES):
        (data / str(copy)).mkdir(parents=True)
        for path in PICTURES:
            shutil.copy(path, data / str(copy))
    (data / "junk.png").write_text("junk")
    command = [sys.executable, "-m", "la_neuron", "detect", demo.CHECKPOINT, data, "--labels", "circle,square"]
    command += ["--temperature", "0", "--workers", "2", "--out", out]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (out.exists() and out.stat().st_size):
                assert run.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            lost, _ = workers_of(run)
            lost.kill()
            assert out.read_bytes().count(b"\n") < COPIES * len(PICTURES) / 2
            assert run.wait(PATIENCE_SECONDS) == 3
        finally:
            run.kill()
    records = {record["image"]: record for record in read_records(out)}
    assert len(read_records(out)) == len(records) == COPIES * len(PICTURES) + 1
    assert "not an image" in records.pop(str(data / "junk.png"))["error"]
    expected = {path.name: eager.detect(path, "circle,square", temperature=0).xyxy for path in PICTURES}
    for image, record in records.items():
        np.testing.assert_allclose(np.reshape(record["xyxy"], (-1, 4)), expected[Path(image).name])


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "how many workers"), ({"workers": 0}, "at least 1"), ({"workers": 2, "cores": "0-1"}, "leave cores out")],
)
def test_impossible_pools_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        RayPool(demo.CHECKPOINT, **options)
