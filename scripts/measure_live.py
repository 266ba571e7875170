"""Measures how old `watch`'s results are, and its memory, across a restart of the source.

The source sends 30 frames a second on loopback, and each frame shows the time at which it was made. The demo model is
slowed to 5 detections a second. The source is MJPEG over HTTP, or with --rtsp, H.264 through that RTSP server.
"""

import argparse
import multiprocessing
import os
import socket
import threading
import time
import warnings
from itertools import count
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import psutil
from PIL import Image

import la_neuron
from la_neuron.core.images.picture import Picture

RATE, DETECTION_SECONDS, BREAK_SECONDS = 30, 0.2, 3
WIDTH, HEIGHT = 640, 480
BITS, BIT_SIDE = 40, 16  # of the milliseconds, as squares along the top


def send(url: str) -> None:
    scene = np.array(Image.open(la_neuron.demo.SAMPLE_PICTURE).convert("RGB").resize((WIDTH, HEIGHT)))
    is_rtsp = url.startswith("rtsp")
    options = {"rtsp_transport": "tcp"} if is_rtsp else {"listen": "1"}
    video = av.open(url, "w", "rtsp" if is_rtsp else "mpjpeg", container_options=options | {"flush_packets": "1"})
    tuning = {"preset": "ultrafast", "tune": "zerolatency", "g": str(RATE)} if is_rtsp else {"b": "8M"}
    stream: Any = video.add_stream("libx264" if is_rtsp else "mjpeg", RATE, tuning)
    stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p" if is_rtsp else "yuvj420p"
    for number in count():
        time.sleep(-time.monotonic() % (1 / RATE))
        bits = (round(1000 * time.monotonic()) >> np.arange(BITS)) & 1
        scene[:BIT_SIDE] = 255 * bits.repeat(BIT_SIDE)[:, None]
        frame = av.VideoFrame.from_ndarray(scene, "rgb24")
        frame.pts = number
        try:
            video.mux(stream.encode(frame))
        except OSError:  # the viewer has left
            return


def made_at(frame: Picture) -> float:
    bits = np.asarray(frame.upright)[BIT_SIDE // 2, BIT_SIDE // 2 :: BIT_SIDE, 1] > 127
    return int(bits @ (1 << np.arange(BITS))) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rtsp", metavar="URL", help="a path on an RTSP server of your own, to publish to and read")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = arguments.rtsp or f"http://127.0.0.1:{free.getsockname()[1]}/live"
    source, restarted = (
        multiprocessing.get_context("spawn").Process(target=send, args=[url], daemon=True) for _ in "12"
    )
    source.start()
    warnings.simplefilter("ignore", la_neuron.NoticeWarning)
    # The usual cache would still be filling at the end, which would hide a leak.
    detector = la_neuron.NeuronDetector.open(la_neuron.demo.CHECKPOINT, feature_cache_bytes=2**20)
    searched: dict[str, float] = {}

    def slowed(frame: Picture, *query: Any, run: Any = detector.run) -> la_neuron.Result:
        began = time.monotonic()
        result = run(frame, *query)
        time.sleep(max(0, began + DETECTION_SECONDS - time.monotonic()))
        searched.update(began=began, made=made_at(frame), took=time.monotonic() - began)
        return result

    time.sleep(BREAK_SECONDS)  # for the source to start
    threading.Timer(arguments.seconds / 2, source.kill).start()
    threading.Timer(arguments.seconds / 2 + BREAK_SECONDS, restarted.start).start()
    rows, this = [], psutil.Process()
    with detector, patch.object(detector, "run", slowed):
        for result in detector.watch(url, "circle,square", end=arguments.seconds):
            age = time.monotonic() - searched["made"]
            readers = [each for each in this.children() if "live.reader" in " ".join(_command(each))]
            memory = this.memory_info().rss, sum(each.memory_info().rss for each in readers)
            rows.append(
                (
                    result.seconds,
                    age,
                    searched["took"],
                    searched["began"] - searched["made"],
                    *memory,
                    os.getloadavg()[0],
                )
            )
    seconds, ages, took, waited, own, reader, load = np.array(rows, float).T
    print(f"{len(rows)} results in {seconds[-1]:.0f} s, mean load {load.mean():.1f}")
    print(f"a detection: median {1000 * np.median(took):.0f} ms, longest {1000 * took.max():.0f} ms")
    print(f"a result's age: median {1000 * np.median(ages):.0f} ms, oldest {1000 * ages.max():.0f} ms")
    print(f"at most {(ages / took).max():.2f} times its detection's time; over twice: {(ages > 2 * took).sum()}")
    for at in np.flatnonzero(ages > 2 * took):
        print(f"  result {at}: {ages[at]:.3f} s old, {waited[at]:.3f} before its detection and {took[at]:.3f} in it")
    print(f"the longest time between two results: {np.diff(seconds).max():.1f} s")
    for name, sizes in (("the caller", own), ("the reader", reader)):
        print(f"MiB of {name}, by quarter:", *(f"{np.median(each) / 2**20:.0f}" for each in np.array_split(sizes, 4)))


def _command(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


if __name__ == "__main__":
    main()
