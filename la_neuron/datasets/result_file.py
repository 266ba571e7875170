"""The file that a run appends its lines to, on this machine or in S3."""

import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from la_neuron.datasets.lines import Line, is_torn
from la_neuron.datasets.storage import StorageError, absolute, failing_as, is_file, is_remote, replacing, s3
from la_neuron.datasets.text_files import MAX_LINE_BYTES, json_line, json_object
from la_neuron.errors import InputError

STANDARD_OUTPUT = "-"
SAVE_SECONDS = 2.0
SAVE_SHARE = 0.05  # of the run's time at most. S3 cannot append, so each save there sends the whole file


class LineStream:
    """Standard output, a pipe or a device: written in the same way, with nothing to resume."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        self._stream = stream

    def append(self, line: Line) -> None:
        with failing_as(f"write {self.name}"):
            data = memoryview(json_line(line.to_dict()))
            while data:
                data = data[self._stream.write(data) :]
            self._stream.flush()


class ResultFile(LineStream):
    """`remote` is where the local file is uploaded to."""

    def __init__(self, path: Path, name: str, remote: str | None) -> None:
        super().__init__(path.open("ab", buffering=0), name)
        self.needs_mending = False
        self._path, self._remote = path, remote
        self._unsaved, self._next_save = False, 0.0

    def saved_lines(self) -> Iterator[Line]:
        with failing_as(f"read {self.name}"), self._path.open("rb") as file:
            for number, data in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                self.needs_mending = not data.endswith(b"\n")
                if data.strip() and not is_torn(data.decode(errors="replace")):
                    yield self._read(data, number)

    def _read(self, data: bytes, number: int) -> Line:
        where = f"line {number} of {self.name}"
        try:
            return Line.from_dict(json_object(data, where), where)
        except InputError as cause:
            if number == 1 and b'"format_version"' not in data:
                raise InputError(f"{self.name} exists and is not a result file. Choose another output file") from None
            raise InputError(f"{cause}. To resume, delete that line: its image is then done again") from None

    def rewrite(self, lines: Iterable[Line]) -> None:
        with replacing(self._path) as draft, draft.open("wb") as file:
            draft.chmod(self._path.stat().st_mode)
            file.writelines(json_line(line.to_dict()) for line in lines)
        self._stream.close()
        self._stream = self._path.open("ab", buffering=0)
        self._unsaved = True

    def append(self, line: Line) -> None:
        whole = os.fstat(self._stream.fileno()).st_size
        try:
            super().append(line)
        except BaseException:
            with suppress(OSError):
                self._stream.truncate(whole)
            raise
        self._unsaved = True
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        started = time.monotonic()
        with failing_as(f"write {self.name}"):
            if self._remote:
                s3().put_file(str(self._path), self._remote)
            else:
                os.fsync(self._stream.fileno())
        ended = time.monotonic()
        self._unsaved, self._next_save = False, ended + max(SAVE_SECONDS, (ended - started) / SAVE_SHARE)

    def close(self) -> None:
        self._stream.close()


@contextmanager
def open_output(out: str) -> Iterator[LineStream]:
    if out == STANDARD_OUTPUT:
        yield LineStream(sys.stdout.buffer, "the standard output")
        return
    location = absolute(out)
    with ExitStack() as stack:
        with failing_as(f"write {out}"):
            if out.endswith("/") or (not is_remote(location) and Path(location).is_dir()):
                raise InputError(f"{out} is a folder. Name a file for the results, such as results.jsonl")
            if is_remote(location):
                output: LineStream = ResultFile(stack.enter_context(_downloaded(location)), out, location)
            elif location.startswith(("/dev/std", "/dev/fd/")) or (Path(location).exists() and not is_file(location)):
                output = LineStream(stack.enter_context(Path(location).open("ab", buffering=0)), out)
            else:
                output = ResultFile(stack.enter_context(_locked(Path(location).resolve(), out)), out, None)
        if not isinstance(output, ResultFile):
            yield output
            return
        stack.callback(output.close)
        try:
            yield output
        except BaseException:
            with suppress(StorageError):  # the first failure is the one to report
                output.save()
            raise
        output.save()


@contextmanager
def _downloaded(location: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="la-neuron-") as folder:
        path = Path(folder) / "results.jsonl"
        if is_file(location):
            s3().get_file(location, str(path))
        else:
            s3().pipe_file(location, b"")  # refused credentials should show before the model is loaded
        yield path


@contextmanager
def _locked(path: Path, name: str) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, is_new = path.with_name(f".{path.name}.lock"), not path.exists()
    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise InputError(f"another run is writing {name}. Wait for it, or choose another output file") from None
    with held:
        try:
            yield path
        finally:
            with suppress(OSError):
                if is_new and path.stat().st_size == 0:
                    path.unlink()
                lock.unlink()
