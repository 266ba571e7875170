"""Times reading a short range from a video and a PDF, at one length and at ten times that."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np

from la_neuron import pages
from la_neuron.core.errors import require

RATE, CLIP_SECONDS = 30, 10


def write_clip(path: Path) -> Path:
    """720p H.264 of a texture that moves, with a key frame every two seconds."""
    texture = np.random.default_rng(0).integers(0, 255, (45, 120, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=RATE, options={"preset": "veryfast", "g": str(2 * RATE)})
        stream.width, stream.height = 1280, 720
        for at in range(RATE * CLIP_SECONDS):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, 2 * at : 2 * at + 1280].copy())))
        video.mux(stream.encode())
    return path


def write_repeated(clip: Path, path: Path, seconds: int) -> Path:
    with av.open(str(path), "w") as video, av.open(str(clip)) as source:
        stream = video.add_stream_from_template(source.streams.video[0])
        for offset in range(0, seconds, CLIP_SECONDS):
            with av.open(str(clip)) as again:
                for packet in again.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        ticks = round(offset / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                        video.mux(packet)
    return path


def write_pdf(path: Path, count: int) -> Path:
    with require("pypdfium2", "media", "Writing a PDF").PdfDocument.new() as document:
        for _ in range(count):
            document.new_page(595, 842).close()
        document.save(path)
    return path


def report(path: Path, **choice: Any) -> None:
    started = time.process_time()
    count = sum(1 for _ in pages(path, **choice))
    print(f"{path.name} {choice}: {count} images in {time.process_time() - started:.2f} s of processor time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=6, help="the shorter video's length")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as temporary:
        clip = write_clip(Path(temporary, "clip.mp4"))
        for times in (1, 10):
            seconds, count = 60 * minutes * times, 200 * times
            video = write_repeated(clip, Path(temporary, f"{seconds}s.mp4"), seconds)
            report(video, end=10, fps=1)
            report(video, start=seconds - 10, fps=1)
            if times == 1:
                report(video, fps=1 / seconds)  # all of it is decoded
            report(write_pdf(Path(temporary, f"{count}p.pdf"), count), pages=f"{count - 2}-")


if __name__ == "__main__":
    main()
