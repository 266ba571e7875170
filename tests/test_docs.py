"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from la_neuron.core.settings import ServerOptions, Settings
from la_neuron.engine.profiles import load_profile
from scripts import write_commands
from tests.support.interface import PAGES
from tests.support.recorded import ROOT, TINY
from tests.support.running import started

BLOCK = r"((?:(?!```)(?s:.))*)```"
EXAMPLE = re.compile(rf"(<!-- not run: .* -->\n)?```(sh|python|toml)\n{BLOCK}(?:\n\n```(?:text|json)\n{BLOCK})?")
DOCUMENTED_URL = "http://127.0.0.1:8080"


def text(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return [example for skipped, *example in EXAMPLE.findall(text(page)) if not skipped]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with started(tmp_path_factory.mktemp("server"), "la_neuron", "serve", TINY) as running:
        yield running.ready().url


def run_command(command, cli):
    """Ours run in this process, which saves importing torch for each."""
    program, *arguments = shlex.split(command, comments=True) or [""]
    if program == "la-neuron" and not {"|", ">", "&&"} & set(arguments):
        status, output, errors = cli(*arguments)
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", command], capture_output=True, text=True, env=os.environ | {"PATH": path}
        )
        status, output, errors = done.returncode, done.stdout, done.stderr
    assert status == 0, (command, errors)
    return output + errors


def without_fractions(output):
    """Times and the last digits of a score differ between machines, and a table's spacing with them.

    Whole numbers stay, so boxes and counts are compared. Write `...` for one that varies.
    """
    return re.sub(r"\s+", "", re.sub(r"\b[0-9a-f]{12,}\b|\d+(?:\.\d+)+(?:e[-+]\d+)?", "0", output))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: f"{page.parent.name}/{page.name}")
def test_the_examples_run_and_print_what_is_shown(needs_xla, page, cli, capsys, tmp_path, monkeypatch, request):
    for name in ("la_neuron", "scripts", "compile"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code, shown in examples(page):
        served = request.getfixturevalue("url") if DOCUMENTED_URL in code else DOCUMENTED_URL
        code, output = code.replace(DOCUMENTED_URL, served), ""
        if language == "python":
            exec(code, names)
            output = capsys.readouterr().out
        elif language == "toml":
            (tmp_path / "example.toml").write_text(code)
            load_profile("example.toml")
        else:
            output = "".join(run_command(each, cli) for each in code.replace("\\\n", " ").splitlines())
        printed = without_fractions(output.replace(served, DOCUMENTED_URL))
        for piece in re.split(r"\n|\.\.\.", shown):
            assert without_fractions(piece) in printed, f"{piece!r} is not in:\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                file,
                anchor,
            )


def test_pages_that_the_code_names_exist_and_all_are_listed():
    mention = re.compile(r"docs/[\w/-]+\.md")
    named = {name for path in ROOT.glob("la_neuron/**/*.py") for name in mention.findall(text(path))}
    assert named and named <= {str(page.relative_to(ROOT)) for page in PAGES[1:]} == set(
        mention.findall(text(PAGES[0]))
    )


def documented(page):
    """The default and the meaning of each name in a page's tables of three columns."""
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|([^|]*)\|$", text(ROOT / "docs/reference" / page), re.MULTILINE)
    return {
        name.strip("-").replace("-", "_"): (default.strip(), meaning.strip())
        for names, default, meaning in rows
        for name in re.findall(r"`(.*?)`", names)
    }


@pytest.mark.parametrize(("page", "schema"), [("detecting.md", Settings), ("serving.md", ServerOptions)])
def test_every_setting_is_listed_with_its_default_and_a_meaning(page, schema):
    rows = documented(page)
    for name, field in schema.model_fields.items():
        default, meaning = rows[name]
        assert len(meaning.split()) >= 3, name
        if isinstance(field.default, bool):
            assert default == ("on" if field.default else "off"), name
        elif field.default:
            assert str(field.default) in re.findall(r"[\w.]+", default), name


def test_the_page_of_commands_is_their_help():
    assert text(write_commands.OUT) == write_commands.source(), "run scripts/write_commands.py"
