"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from la_neuron.profiles import load_profile
from la_neuron.settings import ServerOptions, Settings
from tests.support.recorded import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .* -->\n)?```(sh|python|toml)\n((?s:.*?))```")


def text(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return [(language, code) for skipped, language, code in EXAMPLE.findall(text(page)) if not skipped]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(needs_xla, page, cli, tmp_path, monkeypatch):
    for name in ("la_neuron", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            (tmp_path / "example.toml").write_text(code)
            load_profile("example.toml")
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                if program == "python":
                    subprocess.run([sys.executable, *arguments], check=True)
                else:
                    status, _, errors = cli(*arguments)
                    assert (program, status) == ("la-neuron", 0), errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
    named = {name for path in ROOT.glob("la_neuron/**/*.py") for name in re.findall(r"docs/[\w-]+\.md", text(path))}
    assert named and named <= {f"docs/{page.name}" for page in PAGES[1:]} == set(
        re.findall(r"docs/[\w-]+\.md", text(PAGES[0]))
    )


def documented(page):
    """The default and the meaning of each name in a page's tables of three columns."""
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|([^|]*)\|$", text(ROOT / "docs" / page), re.MULTILINE)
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
