"""The process that holds one connection to a live source, and hands over the newest frame when it is asked.

It is a process because no thread can be stopped while FFmpeg waits for a stalled source. It also keeps FFmpeg's log,
which quotes passwords, and FFmpeg's crashes away from the caller.
"""

import errno
import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from la_neuron.core.images.reading import Decoded
from la_neuron.core.images.videos import PIXEL_LIMIT, open_video, read_frame
from la_neuron.core.live.sources import Source

SETTLING_SECONDS = 0.3  # what comes this soon after connecting is a backlog, or else a whole file
STALE_SECONDS = 1.0  # rather than hand over an older frame, it waits for the next
SLOW_PATIENCE = 3  # times the usual: for a key frame, and for a playlist's next segment
PLAYLISTS = ("hls", "dash")
PLAYING_SPEED = 1.1  # of a playlist's segments, which come whole. Above 1, so that a delay shrinks
MOST_PACKETS = 1000  # that wait for the decoder, in a stream with no key frames
IS_A_FILE = "it is a file or a recording, and not a live stream. Download it first"
NO_CONNECTION = (  # FFmpeg has one code for all of these
    "no connection could be made. Check the host's name, and for TLS its certificate, which SSL_CERT_FILE may hold"
)


class Frame(NamedTuple):
    decoded: Decoded
    number: int  # skipped frames count too
    arrived: float  # by `time.monotonic`, which all processes share


class Break(NamedTuple):
    """Why there will be no more frames. FFmpeg's own errors quote the address, so none is passed on."""

    reason: str
    is_final: bool = False


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def main() -> None:
    """Reads a source and its patience, and then answers each deadline with a `Frame`, a `Break` or None."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a camera's driver may print
    try:
        reader = _Reader(*pickle.load(requests))
        while True:
            send(reader.take(pickle.load(requests)), replies)
    finally:
        os._exit(0)  # the caller has gone


class _Reader:
    """One thread receives and another decodes, so a slow decoder skips to the last key frame and never lags further."""

    def __init__(self, source: Source, patience: float) -> None:
        import av

        self._av, self._source, self._patience = av, source, patience
        self._changed = threading.Condition()
        self._packets: deque[tuple[Any, int, float]] = deque(maxlen=MOST_PACKETS)
        self._newest: tuple[Any, int, float] | None = None
        self._break: Break | None = None
        self._is_playlist = False
        self._received_at = self._decoded_at = time.monotonic()
        self._live_from = math.inf
        self._start(self._receive)

    def take(self, deadline: float) -> Frame | Break | None:
        with self._changed:
            while not self._break:
                now, newest, self._newest = time.monotonic(), self._newest, None
                if newest and now - self._decoded_at < STALE_SECONDS:
                    break
                if now >= deadline:
                    return None
                longest = self._patience * SLOW_PATIENCE
                if now - self._received_at > (silence := longest if self._is_playlist else self._patience):
                    return Break(f"it sent no video for {silence:g} s")
                if now - self._decoded_at > longest:
                    return Break(f"it sent no frame that could be decoded for {longest:g} s")
                self._changed.wait(min(deadline - now, STALE_SECONDS))
            else:
                return self._break
        return Frame(read_frame(newest[0]), *newest[1:])

    def _start(self, work: Callable[..., Break], *arguments: object) -> None:
        def run() -> None:
            try:
                outcome = work(*arguments)
            except (self._av.HTTPUnauthorizedError, self._av.HTTPForbiddenError):
                outcome = Break("access is denied. Check the user and the password, and percent-encode them", True)
            except Exception as error:
                outcome = Break(getattr(error, "strerror", None) or type(error).__name__)
                if self._source.format is None and getattr(error, "errno", None) == errno.EIO:
                    outcome = Break(NO_CONNECTION)
            with self._changed:
                self._break = outcome
                self._changed.notify_all()

        threading.Thread(target=run, daemon=True).start()

    def _receive(self) -> Break:
        av, source = self._av, self._source
        video = open_video(source.location, source.format, **source.options)
        self._is_playlist = video.format.name in PLAYLISTS
        length = video.duration if self._is_playlist or video.format.name == "rtsp" else video.size
        if (length or 0) > 0:
            return Break(IS_A_FILE)
        if (stream := video.streams.best("video")) is None or stream.codec_context is None:
            return Break("it holds no video that FFmpeg can decode")
        for other in video.streams:  # or all of a playlist's variants are downloaded
            other.discard = av.stream.Discard.default if other.index == stream.index else av.stream.Discard.all
        stream.codec_context.options = dict(PIXEL_LIMIT)
        self._live_from = time.monotonic() + SETTLING_SECONDS
        self._start(self._decode, stream.codec_context)
        packets = _packets(video, stream)
        with suppress(av.FFmpegError):  # a connection that closes gives one or none, by its protocol
            for number, packet in enumerate(_paced(packets) if self._is_playlist else packets):
                with self._changed:
                    if packet.is_keyframe:
                        self._packets.clear()
                    self._received_at = time.monotonic()
                    self._packets.append((packet, number, self._received_at))
                    self._changed.notify_all()
        if self._received_at < self._live_from:
            return Break("it ended at once, as a file does. If it is one, download it first")
        return Break("its video broke off")

    def _decode(self, codec: Any) -> Break:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._packets)
                packet, number, arrived = self._packets.popleft()
            with suppress(self._av.InvalidDataError):  # the frames after it may be sound
                if (frames := codec.decode(packet)) and arrived >= self._live_from:
                    with self._changed:
                        self._newest, self._decoded_at = (frames[-1], number, arrived), time.monotonic()
                        self._changed.notify_all()


def _packets(video: Any, stream: Any) -> Iterator[Any]:
    while True:
        try:
            yield from (packet for packet in video.demux(stream) if packet.size)
            return
        except BlockingIOError:  # a Mac's camera has no frame yet
            time.sleep(0.005)


def _paced(packets: Iterator[Any]) -> Iterator[Any]:
    """Or all but the last frame of each segment would be skipped."""
    due, before = 0.0, None
    for packet in packets:
        now, seconds = time.monotonic(), float((packet.dts or 0) * packet.time_base)
        step = 0 if before is None else min(max(seconds - before, 0), STALE_SECONDS)  # its clock may jump
        due, before = max(due + step / PLAYING_SPEED, now), seconds
        time.sleep(due - now)
        yield packet
