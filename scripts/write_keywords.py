"""Writes la_neuron/core/keywords.py from the schemas, which define each keyword. Run it after changing one."""

import subprocess
import sys
import textwrap
from pathlib import Path

from la_neuron.core.results.drawing import DrawOptions
from la_neuron.core.settings import EngineOptions, Paging, Settings
from la_neuron.core.signatures import keywords_of
from la_neuron.datasets.formats.selection import ExportOptions
from la_neuron.datasets.scoring.score_results import ScoringOptions
from la_neuron.engine.artifact.options import CompilerOptions

OUT = Path(__file__).parents[1] / "la_neuron" / "core" / "keywords.py"
SCHEMAS = (Settings, Paging, EngineOptions, CompilerOptions, DrawOptions, ExportOptions, ScoringOptions)
HEAD = '''"""The keywords of public calls, for editors and type checkers. scripts/write_keywords.py writes this file."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict
'''


def source() -> str:
    lines = [HEAD]
    for schema in SCHEMAS:
        lines.append(f"class {schema.__name__.removesuffix('Options')}Keywords(TypedDict, total=False):")
        for each in keywords_of(schema):
            default = "" if each.default is None else f" (default {each.default!r})"
            docstring = textwrap.fill(f'"""{each.meaning}{default}"""', 116)
            lines.append(textwrap.indent(f"{each.name}: {each.kind}\n{docstring}", "    "))
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(OUT)]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    OUT.write_text(source(), encoding="utf-8")
