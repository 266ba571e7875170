import os

import pytest

from la_neuron import InputError, LaNeuronError, detect_dataset, read_results
from la_neuron.datasets.sources.listing import list_files
from tests.support.folders import MIXED_LINES, read_records, summarised, write_grey, write_mixed_folder
from tests.support.media import greys, write_video
from tests.support.mutations import mutations


def listed(location, folder):
    return [each.path.removeprefix(f"{folder}/") for each in list_files(str(location))]


def test_a_folder_gives_a_line_for_each_image_page_and_frame(reader, tmp_path):
    data = write_mixed_folder(tmp_path / "data")
    (data / "notes.txt").write_text("not a manifest here")
    (data / "._1.png").write_text("what macOS leaves")
    (data / "a" / "up").symlink_to(data)
    summary = detect_dataset(reader, [data, data / "a/1.png"], "cat", out=tmp_path / "new/r.jsonl")
    assert summarised(read_records(tmp_path / "new/r.jsonl"), data) == MIXED_LINES
    assert (summary.files, summary.results, summary.errors, summary.detections) == (5, 9, 0, 9)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["r.jsonl"]


def test_stride_and_dpi_reach_the_files(reader, tmp_path):
    data = write_mixed_folder(tmp_path)
    lines = []
    detect_dataset(
        reader, [data / "doc.pdf", data / "clip.mp4"], "cat", out=None, on_line=lines.append, dpi=300, stride=3
    )
    assert [line.origin.place for line in lines[2:]] == [{"frame": 0, "seconds": 0}, {"frame": 3, "seconds": 0.3}]
    assert lines[0].result.image_size == (128, 96)


def test_globs_and_names_that_look_like_them(tmp_path):
    write_mixed_folder(tmp_path)
    write_grey(tmp_path / "shots [1]" / "X.PNG", 1)
    assert sorted(listed(tmp_path / "**/1.png", tmp_path)) == ["a/1.png", "b/1.png"]
    assert listed(tmp_path / "shots [1]", tmp_path) == ["shots [1]/X.PNG"]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("list.txt", "b/1.png\n\n# a comment\n a/2.png \n", "utf-8"),
        ("list.txt", '"b\\1.png"\r\na\\2.png', "utf-16"),
        ("list.csv", "id,Image Path\n7,b/1.png\n,\n8,a/2.png\n", "utf-8-sig"),
        ("list.csv", 'My photos\nnote;file\n"x;\ny";b/1.png\nz;a/2.png\n', "utf-8"),
        ("list.csv", "```csv\nimage\nb/1.png\na/2.png\n```\n\x1a", "utf-8"),
        ("list.tsv", "image\tnote\nb/1.png\ta, b\na/2.png\t\n", "utf-8"),
        ("list.jsonl", '{"image_path": "b/1.png"}\n\n{"image": "a/2.png", "more": 1}', "utf-8"),
        ("list.manifest", '{"source-ref": "b/1.png"}\r{"source-ref": "./a/2.png"}\r', "utf-8"),
    ],
)
def test_manifests_as_they_come(tmp_path, name, text, encoding):
    write_mixed_folder(tmp_path)
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert listed(tmp_path / name, tmp_path) == ["b/1.png", "a/2.png"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("list.csv", b"a,b\n1,2\n", "no column of paths"),
        ("list.csv", b'image\n"a.png\nb.png\nc.png\n', "never closed"),
        ("list.jsonl", b'{"image": "a.png"}\n{"image": 5}\n', "line 2 of .* names no image"),
        ("list.txt", "é.png".encode("latin-1"), "line 1 of .* is not UTF-8"),
        ("list.txt", b"https://example.invalid/a.png", "neither a local path nor"),
    ],
)
def test_bad_manifests_name_their_fault(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        listed(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    ("name", "data"),
    [("m.txt", b"a.png\nb/c.png\n"), ("m.csv", b'id,image\n1,"a.png"\n'), ("m.jsonl", b'{"image": "a.png"}\n')],
)
def test_damaged_manifests_raise_only_our_errors(reader, tmp_path, name, data):
    refused = 0
    for damaged in mutations(data, 90):
        (tmp_path / name).write_bytes(damaged)
        try:
            detect_dataset(reader, tmp_path / name, "cat", out=os.devnull)
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 90


def test_bad_files_get_error_lines_in_their_places(reader, tmp_path):
    write_grey(tmp_path / "good.png", 1)
    (tmp_path / "junk.jpg").write_text("junk")
    (tmp_path / "junk.pdf").write_text("%PDF-1.4 junk")
    os.mkfifo(tmp_path / "pipe.png")
    names = ["junk.jpg", "absent.png", "good.png", "pipe.png", "junk.pdf"]
    (tmp_path / "list.txt").write_text("\n".join(names))
    summary = detect_dataset(reader, tmp_path / "list.txt", "cat", out=tmp_path / "r.jsonl")
    records = read_records(tmp_path / "r.jsonl")
    assert [record["image"] for record in records] == names
    for record, words in zip(records, ["not an image", "No such file", "none", "not a file", "damaged"], strict=True):
        assert words in record.get("error", "none")
    assert (summary.results, summary.errors) == (1, 4)


def test_a_name_that_is_not_utf8_survives(reader, tmp_path):
    path = write_grey(tmp_path / "data" / os.fsdecode(b"caf\xe9.png"), 1)
    for already_done in (0, 1):
        summary = detect_dataset(reader, path.parent, "cat", out=tmp_path / "r.jsonl", draw=tmp_path / "drawn")
        assert summary.already_done == already_done
    assert [line.origin.path for line in read_results(tmp_path / "r.jsonl")] == [str(path)]
    assert len(list((tmp_path / "drawn").iterdir())) == 1


def test_drawings_are_distinct_and_never_become_or_replace_inputs(reader, tmp_path):
    for name in ("a/1.jpg", "b/1.jpg", "a/1.png"):
        write_grey(tmp_path / name, 1)
    write_video(tmp_path / "clip.mp4", greys(1))
    for _ in range(2):
        assert detect_dataset(reader, tmp_path, "cat", out=None, draw=tmp_path).results == 4
    drawn = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.boxes.jpg"))
    assert drawn == [f"{name}.boxes.jpg" for name in ("a/1.jpg", "a/1.png", "b/1.jpg", "clip.mp4.frame000000")]
    with pytest.raises(InputError, match="could replace the input"):
        detect_dataset(reader, tmp_path / drawn[0], "cat", out=None, draw=tmp_path)


def test_the_output_is_never_an_input_or_a_strangers_file(reader, tmp_path):
    image = write_grey(tmp_path / "data/1.png", 1)
    (tmp_path / "link.jsonl").symlink_to(image)
    (tmp_path / "list.jsonl").write_text('{"image": "data/1.png"}')
    before = {path: path.read_bytes() for path in (image, tmp_path / "list.jsonl")}
    for inputs, out, message in [
        ("data", "link.jsonl", "one of the inputs"),
        ("list.jsonl", "list.jsonl", "one of the inputs"),
        ("data", "list.jsonl", "not a result file"),
        ("data", ".", "is a folder"),
    ]:
        with pytest.raises(InputError, match=message):
            detect_dataset(reader, tmp_path / inputs, "cat", out=tmp_path / out)
    assert before == {path: path.read_bytes() for path in before}
