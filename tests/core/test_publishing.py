"""A write replaces only what we wrote and nobody has changed, on disk and in S3."""

import itertools
import json
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest
from botocore.client import BaseClient

from la_neuron import InputError, StorageError
from la_neuron.core.storage import s3
from la_neuron.core.storage.files import exclusive, replacing
from la_neuron.core.storage.publishing import LEASE, LEDGER, check_replaceable, publishing
from tests.support.s3 import before_requests, count_calls

OLD = {"data.yaml": "old", "a/same": "same", "a/changed": "old", "b/c/gone": "old"}
NEW = {"data.yaml": "new", "a/same": "same", "a/changed": "new", "d/added": "new"}
LATER = {"data.yaml": "later", "a/changed": "later", "e/added": "later"}


@pytest.fixture(scope="module")
def bucket(s3_server):
    return s3_server.create_bucket(Bucket="published", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def prefix(bucket):
    return f"s3://published/{uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def top(request, tmp_path):
    return request.getfixturevalue("prefix") if request.param == "s3" else str(tmp_path / "top")


def write(path, text):
    if s3.is_remote(path := str(path)):
        s3.put_bytes(path, text.encode())
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


def remove(path):
    (s3.delete if s3.is_remote(path) else os.unlink)(path)


def everything(folder):
    if s3.is_remote(folder := str(folder)):
        return {name: s3.get_bytes(f"{folder}/{name}").decode() for name in s3.names_under(folder)}
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def contents(folder):
    return {name: text for name, text in everything(folder).items() if not name.endswith(LEDGER)}


def publish(out, files, meanwhile=lambda: None, **options):
    """A text is a file, and a dictionary a folder. Returns how many publications the memory has counted."""
    with publishing(out, is_folder=isinstance(files, dict), **options) as draft:
        for name, text in files.items() if isinstance(files, dict) else [("", files)]:
            write(draft.path / name, text)
        draft.memory["count"] = draft.memory.get("count", 0) + 1
        meanwhile()
    return draft.memory["count"]


def test_a_folder_is_updated_around_other_peoples_files(top, temporary):
    theirs, caches = {"a/notes": "mine", "a/deep/x.cache": "mine"}, ["a/*.cache"]
    assert publish(top, OLD) == 1
    for name, text in (theirs | {"a/x.cache": "stale"}).items():
        write(f"{top}/{name}", text)
    assert publish(top, OLD, caches=caches) == 2 and "a/x.cache" in contents(top)
    remove(f"{top}/a/same")
    assert publish(top, NEW, caches=caches) == 3 and contents(top) == NEW | theirs
    assert not Path(top, "b").exists() and not any(temporary.iterdir())


def test_adding_keeps_earlier_files_as_ours(top):
    write(f"{top}/notes", "mine")
    publish(top, OLD, adds=True)
    publish(top, NEW, adds=True)
    assert contents(top) == OLD | NEW | {"notes": "mine"}
    publish(top, LATER)
    assert contents(top) == LATER | {"notes": "mine"}


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        *((name, "mine", "has been edited since") for name in ("a/same", "a/changed", "b/c/gone")),
        ("a/changed", "", "has been edited since"),
        ("d/added", "mine", "is not an earlier export"),
        ("d", "mine", "is a file or a link, not a folder"),
        ("d/added/x", "mine", "is a folder, not a file"),
    ],
)
def test_work_done_even_during_the_draft_is_refused_with_nothing_changed(top, name, text, reason):
    publish(top, OLD)
    before = everything(top)
    with pytest.raises(InputError, match=f"^{top}/{name.removesuffix('/x')} {reason}"):
        publish(top, NEW, lambda: write(f"{top}/{name}", text))
    assert everything(top) == before | {name: text}


def test_the_new_bytes_an_empty_stranger_and_our_own_layout_are_no_obstacle(top):
    write(f"{top}/.DS_Store", "")
    publish(top, OLD)
    write(f"{top}/a/changed", "new")
    write(f"{top}/d/added", "")
    for files in (NEW, {"a": "a file now", "data.yaml/x": "a folder now"}):
        publish(top, files)
        assert contents(top) == files | {".DS_Store": ""}


@pytest.mark.parametrize(
    ("name", "is_folder", "reason"),
    [("a", True, "is not an earlier export"), ("a", False, "is not a file"), ("a/b", True, "is not a folder")],
)
def test_what_is_not_ours_is_refused_on_entry(top, name, is_folder, reason):
    write(f"{top}/a/b", "mine")
    with pytest.raises(InputError, match=reason), publishing(f"{top}/{name}", is_folder=is_folder):
        pytest.fail("entered")
    assert everything(top) == {"a/b": "mine"}


@pytest.mark.parametrize("name", ["a.csv", "é" * 125 + ".csv"], ids=["short", "long"])
def test_a_single_file(top, name):
    write(out := f"{top}/{name}", "mine")
    for reason in ("is not an earlier export", "has been edited"):
        before = everything(top)
        for attempt in (check_replaceable, lambda out: publish(out, "new")):
            with pytest.raises(InputError, match=f"^{out} {reason}"):
                attempt(out)
        assert everything(top) == before
        remove(out)
        assert [publish(out, "old"), publish(out, "new")] == [1, 2] and contents(top) == {name: "new"}
        check_replaceable(out)
        write(out, "mine")
    write(out, "")
    publish(out, "last")
    assert contents(top) == {name: "last"}


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "files": [1]}', '{"format_version": 2}'])
def test_a_ledger_that_cannot_be_read_is_refused(top, text):
    write(f"{top}/{LEDGER}", text)
    with pytest.raises(InputError, match="newer la-neuron" if "2" in text else "is damaged"):
        publish(top, NEW)


def test_a_ledger_cannot_lead_out_of_its_folder(tmp_path):
    publish(out := tmp_path / "out", {"a": "same"})
    write(outside := tmp_path / "outside/a", "same")
    (out / "link").symlink_to(outside.parent)
    ledger = json.loads((out / LEDGER).read_text())
    ledger["files"] |= dict.fromkeys(["../outside/a", str(outside), "link/a", "", "\0"], ledger["files"]["a"])
    write(out / LEDGER, json.dumps(ledger))
    with pytest.raises(InputError, match="link, not a folder"):
        publish(out, {"link/a": "new"})
    publish(out, {"a": "new"})
    assert everything(outside.parent) == {"a": "same"}


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_failing_writer_leaves_nothing_and_names_the_output(top, is_folder, temporary):
    out = f"{top}/deep/out"
    with pytest.raises(InputError, match=f"^{out} is wrong$"), publishing(out, is_folder=is_folder) as draft:
        write(draft.scratch / "a", "a")
        raise InputError(f"{draft.path} is wrong")
    assert everything(top) == {} and not Path(top).exists() and not any(temporary.iterdir())


def test_the_current_folder_is_updated_in_place(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    publish(".", OLD)
    same = Path("a/same").stat().st_ino
    with publishing(".", is_folder=True) as draft:
        write(draft.path / "a/same", "same")
        (draft.path / "b").mkdir()
    assert sorted(map(str, Path().rglob("*"))) == [LEDGER, "a", "a/same", "b"] and Path("a/same").stat().st_ino == same


def test_mode_and_link_are_kept(tmp_path):
    publish(target := tmp_path / "real/a.csv", "old")
    target.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(target)
    with publishing(link) as draft:
        assert draft.scratch.parent.stat().st_mode & 0o077 == 0 and draft.path.is_relative_to(draft.scratch.parent)
        draft.path.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"
    assert [path.stat().st_mode & 0o777 for path in target.parent.iterdir()] == [0o600, 0o600]
    target.chmod(0o640)
    with exclusive(link), replacing(link) as new:
        assert new.stat().st_mode & 0o077 == 0
        new.write_text("last")
        with pytest.raises(InputError, match="another run"), exclusive(target):
            pass
    assert link.is_symlink() and target.read_text() == "last" and target.stat().st_mode & 0o777 == 0o640


def test_an_edit_between_the_check_and_the_move_is_kept(tmp_path, monkeypatch):
    publish(out := tmp_path / "out", OLD)
    move = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (write(out / "data.yaml", "my edit"), move(*paths)))
    with pytest.raises(InputError, match=r"another writer has changed .*data\.yaml"):
        publish(out, NEW)
    assert contents(out)["data.yaml"] == "my edit"


def is_killed(step, out, files):
    """Publishes in a child, which dies with no cleaning up just before its change of that number."""
    client = s3.is_remote(out) and s3.s3()
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    try:
        steps, patch = itertools.count(), pytest.MonkeyPatch()

        def die(*_):
            if next(steps) == step:
                os._exit(9)

        def dying(change):
            return lambda *arguments, **options: die() or change(*arguments, **options)

        if s3.is_remote(out):
            client.close()  # the parent's connections
            s3._client = lambda *_: client  # a new one is slow to make
            s3.FILES_AT_ONCE = 1
            for operation in ("PutObject", "DeleteObject"):
                before_requests(patch, operation, die)
        else:
            for name in ("replace", "rename", "unlink", "rmdir", "mkdir"):
                patch.setattr(Path, name, dying(getattr(Path, name)))
            patch.setattr(shutil, "rmtree", dying(shutil.rmtree))
        publish(out, files)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("old", "new", "later"),
    [(OLD, NEW, NEW), (OLD, NEW, LATER), (None, NEW, LATER), ("old", "new", "later"), (None, "new", "later")],
    ids=["same", "other", "first", "file", "first file"],
)
def test_after_a_kill_at_any_step_the_next_export_finishes(top, temporary, monkeypatch, old, new, later):
    monkeypatch.setattr(s3, "LEASE_SECONDS", -1)
    for step in itertools.count():
        out = f"{top}/{step}/out"
        if old:
            publish(out, old)
        if not is_killed(step, out, new):
            break
        if isinstance(new, dict) and (found := contents(out)).get("data.yaml") == "new":
            assert new.items() <= found.items()
        publish(out, later)
        wanted = {f"out/{name}": text for name, text in later.items()} if isinstance(later, dict) else {"out": later}
        assert contents(f"{top}/{step}") == wanted and not any(temporary.iterdir())
        assert all(any(path.iterdir()) for path in Path(top, str(step)).rglob("*") if path.is_dir())
    assert step >= 5


def test_what_a_killed_export_wrote_is_still_ours_after_one_that_adds(tmp_path):
    for step in itertools.count():
        publish(out := str(tmp_path / str(step)), OLD)
        if not is_killed(step, out, NEW):
            break
        publish(out, {"more": "more"}, adds=True)
        publish(out, LATER)
        assert contents(out) == LATER and not any(Path(out, name).exists() for name in "bd")
    assert step >= 5


@pytest.mark.parametrize("files", [OLD, "old"], ids=["folder", "file"])
def test_a_second_writer_is_refused(top, files):
    def second():
        with pytest.raises(InputError, match=f"^another run is writing {top}/out\\. "):
            publish(f"{top}/out", files)

    assert [publish(f"{top}/out", files, second) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("is_expired", [False, True])
def test_of_two_writers_that_both_saw_no_lease_one_wins(prefix, monkeypatch, is_expired):
    def race(_):
        try:
            with s3.leased(f"{prefix}/{LEASE}", prefix):
                return over.wait(5) and "won"
        except InputError as error:
            over.set()
            return "about a minute" in str(error) and "refused"

    if is_expired:
        write(f"{prefix}/{LEASE}", "a killed run's")
        monkeypatch.setattr(s3, "LEASE_SECONDS", -1)
    both, in_turn, over, put = threading.Barrier(2), threading.Lock(), threading.Event(), s3.put_bytes

    def put_together(*arguments):
        both.wait(5)
        with in_turn:  # moto's check and write are two steps
            return put(*arguments)

    monkeypatch.setattr(s3, "put_bytes", put_together)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(race, range(2))) == {"won", "refused"}
    assert everything(prefix) == {}


def test_a_lease_goes_by_the_clock_of_s3(prefix, monkeypatch):
    def later(address):
        reply = head(address)
        reply["ResponseMetadata"]["HTTPHeaders"]["date"] = "Fri, 01 Jan 2100 00:00:00 GMT"
        return reply

    write(f"{prefix}/{LEASE}", "a killed run's")
    with pytest.raises(InputError, match="another run"):
        publish(prefix, NEW)
    head = s3.head
    monkeypatch.setattr(s3, "head", later)
    assert publish(prefix, NEW) == 1 and contents(prefix) == NEW


def test_a_lease_is_renewed_while_the_writer_works(prefix, monkeypatch):
    monkeypatch.setattr(s3, "RENEWAL_SECONDS", 0.01)
    puts = threading.Semaphore(0)
    before_requests(monkeypatch, "PutObject", lambda _: puts.release())
    with s3.leased(f"{prefix}/{LEASE}", prefix):
        assert all(puts.acquire(timeout=5) for _ in range(3))
    assert everything(prefix) == {}


def test_a_paused_writer_that_lost_its_lease_writes_nothing(prefix, monkeypatch):
    def pause():
        write(f"{prefix}/{LEASE}", "another run's")
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2 * s3.LEASE_SECONDS)

    with pytest.raises(InputError, match="another run"):
        publish(prefix, NEW, pause)
    assert everything(prefix) == {LEASE: "another run's"}


@pytest.mark.parametrize("name", ["a/changed", "d/added", "b/c/gone"])
def test_an_object_edited_between_the_check_and_the_write_is_kept(prefix, monkeypatch, name):
    def edit(request):
        if request["Key"].endswith(name) and request.get("Body") != b"mine":
            write(f"{prefix}/{name}", "mine")

    publish(prefix, OLD)
    for operation in ("PutObject", "DeleteObject"):
        before_requests(monkeypatch, operation, edit)
    with pytest.raises(InputError, match=f"another writer has changed {prefix}/{name}"):
        publish(prefix, NEW)
    assert contents(prefix)[name] == "mine" and LEASE not in contents(prefix)


def test_only_changes_are_sent_and_an_etag_only_saves_a_download(prefix, monkeypatch):
    publish(prefix, OLD)
    ledger = json.loads(everything(prefix)[LEDGER])
    ledger["etags"]["a/same"] = "as after a copy from another bucket"
    write(f"{prefix}/{LEDGER}", json.dumps(ledger))
    puts, gets = count_calls(monkeypatch, "PutObject"), count_calls(monkeypatch, "GetObject")
    publish(prefix, NEW)
    sent, read = ([each["Key"].partition("/")[2] for each in calls] for calls in (puts, gets))
    assert read == [LEDGER, "a/same"] and sorted(sent[2:4]) == ["a/changed", "d/added"]
    assert sent[:2] + sent[4:] == [LEASE, LEDGER, "data.yaml", LEDGER]


def test_a_missing_bucket_is_a_fault_of_the_storage(bucket):
    with pytest.raises(StorageError, match=r"^cannot write s3://absent/a: .*bucket does not exist"):
        publish("s3://absent/a", NEW)


def test_conditional_writes(prefix):
    first = s3.put_bytes(prefix, b"1", replaces=None)
    assert s3.put_bytes(prefix, b"2", replaces=first) == s3.head(prefix)["ETag"]
    for address, replaces in ((prefix, None), (prefix, first), (f"{prefix}/deleted", first)):
        with pytest.raises(s3.ConflictError):
            s3.put_bytes(address, b"2", replaces=replaces)


def test_an_upload_in_parts_is_conditional_on_completion(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 4)
    write(path := tmp_path / "a", "1234")
    ends = count_calls(monkeypatch, "CompleteMultipartUpload")
    etag = s3.put_file(prefix, path, replaces=None)
    with pytest.raises(s3.ConflictError):
        s3.put_file(prefix, path, replaces=None)
    assert "Uploads" not in s3.s3().list_multipart_uploads(Bucket="published")
    assert s3.put_file(prefix, path, replaces=etag) == s3.head(prefix)["ETag"]
    assert ends[-1]["IfMatch"] == etag  # moto ignores it here


def test_a_repeat_of_our_own_request_is_no_conflict(prefix, monkeypatch):
    send = BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *call: [send(*call[:2], dict(call[2])) for _ in "12"][1])
    first = s3.put_bytes(prefix, b"1", replaces=None)
    assert s3.put_bytes(prefix, b"2", replaces=first) == s3.head(prefix)["ETag"] != first
