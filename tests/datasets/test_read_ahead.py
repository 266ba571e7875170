"""A run reads a few files ahead of the model, and no more."""

import threading
from contextlib import contextmanager

import pytest

from la_neuron import StorageError, detect_dataset
from la_neuron.datasets.runs import runner
from tests.support.folders import read_records, write_grey
from tests.support.media import greys, write_video


class Downloads:
    """Stands before `local_copy`, and keeps count of the copies that exist."""

    def __init__(self, monkeypatch, on_start=lambda path: None):
        self.held, self.peaks, self._on_start, self._copy = set(), [], on_start, runner.local_copy
        monkeypatch.setattr(runner, "local_copy", self._local_copy)

    @contextmanager
    def _local_copy(self, path):
        self.held.add(path)
        self.peaks.append(self.held.copy())
        try:
            self._on_start(path)
            with self._copy(path) as copy:
                yield copy
        finally:
            self.held.remove(path)


@pytest.fixture
def files(tmp_path):
    return [str(write_grey(tmp_path / "data" / f"{number:02}.png", number % 10)) for number in range(30)]


def test_files_are_read_together_and_their_lines_keep_their_order(reader, files, tmp_path, monkeypatch):
    together = threading.Barrier(runner.FILES_AHEAD)
    downloads = Downloads(monkeypatch, lambda path: path in files[: runner.FILES_AHEAD] and together.wait(20))
    detect_dataset(reader, files, "cat", out=tmp_path / "r.jsonl")
    assert [each["image"] for each in read_records(tmp_path / "r.jsonl")] == files
    assert max(map(len, downloads.peaks)) == runner.FILES_AHEAD and not downloads.held


def test_only_one_video_is_on_disk_at_a_time(reader, tmp_path, monkeypatch):
    videos = [write_video(tmp_path / f"{number}.mp4", greys(2)) for number in range(3)]
    downloads = Downloads(monkeypatch)
    assert detect_dataset(reader, videos, "cat", out=None).results == 6
    assert list(map(len, downloads.peaks)) == [1, 1, 1]


def test_a_fault_of_the_storage_keeps_its_place_and_leaves_no_copy(reader, files, tmp_path, monkeypatch):
    def fail(path):
        if path == files[20]:
            raise StorageError("the network is down")

    downloads = Downloads(monkeypatch, fail)
    with pytest.raises(StorageError) as caught:
        detect_dataset(reader, files, "cat", out=tmp_path / "r.jsonl")
    written = [each["image"] for each in read_records(tmp_path / "r.jsonl")]
    assert written == files[: len(written)] and 15 < len(written) <= 20
    assert not downloads.held and caught.value  # whose traceback keeps the readers alive
