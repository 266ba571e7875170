"""The interface that the manual shows, as lines of text. `python -m tests.support.interface` pins new ones."""

import argparse
import dataclasses
import importlib
import inspect
import re

from pydantic import BaseModel

from la_neuron import ClassCounts, ClassScores, EncodedImage, RunCounts, RunScores, TokenDetail
from la_neuron.cli.main import COMMANDS, build_parser
from la_neuron.core.base_call import BaseCall
from la_neuron.core.results.record import ResultRecord
from la_neuron.core.settings import EngineOptions, ServerOptions, Settings
from la_neuron.core.stats import Stats
from la_neuron.datasets.formats.selection import ExportOptions
from la_neuron.datasets.runs.run import Summary
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.scoring.official_metrics import Scores
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.calls.call import Call
from la_neuron.engine.profiles import Profile, shipped_profiles
from la_neuron.serving.app import build_app
from la_neuron.serving.replicas import ReplicaPlacement
from la_neuron.serving.service import Service
from tests.support.recorded import FIXTURES, ROOT

PINNED = FIXTURES / "interface.txt"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOR_USERS = [page for page in PAGES if page.parent != ROOT / "docs"]
MODULES = {
    **dict.fromkeys(("la_neuron", "la_neuron.client", "la_neuron.compat")),  # all that they export
    "la_neuron.demo": ["CHECKPOINT", "SAMPLE_PICTURE"],
    "la_neuron.sagemaker.aws": ["Aws"],
    "la_neuron.sagemaker.compile_job": ["CompileJob", "compile_in_job"],
    "la_neuron.sagemaker.controls": ["Controls"],
}
OPAQUE = ("RayPool", "Aws", "CompileJob", "Controls")  # users only make these and hand them over
INTERNAL = ("engine",)  # the manual uses the word, but not for the attribute
KEYWORDS = (Settings, EngineOptions, CompilerOptions, ExportOptions, ServerOptions, Profile, Origin)
RETURNED = (Stats, Summary, Scores, Line, RunScores, ClassScores, RunCounts, ClassCounts, TokenDetail, EncodedImage)


def _signature(name, function):
    """A line for what is required, and one for each other parameter, so that only additions leave all lines true."""
    required = []
    parameters = inspect.signature(function).parameters
    for at, each in enumerate(parameters.values()):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            yield f"{name}: takes {each.kind.description}"
        elif "settings" in parameters and each.name in Settings.model_fields:
            continue  # every call has them, so they are pinned once
        elif each.default is not each.empty:
            yield f"{name}: {each.name}={each.default!r}" + ("" if each.kind == each.KEYWORD_ONLY else f" at {at}")
        else:
            required.append(each.name)
    yield f"{name}({', '.join(required)})"


def _member(name, member):
    if inspect.isclass(member) and issubclass(member, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in member.__mro__[1:-2])
    elif inspect.isclass(member) and issubclass(member, (dict, BaseModel, BaseCall, *RETURNED)):
        yield name  # users read these and do not make them, so their fields and calls are pinned below
    elif inspect.isclass(member):
        yield from _signature(name, member)
        for key, value in inspect.getmembers(member) if member.__name__ not in OPAQUE else ():
            if key in INTERNAL:
                continue
            if not key.startswith("_") or key in ("__len__", "__iter__", "__getitem__", "__enter__", "__call__"):
                yield from _member(f"{name}.{key}", value)
    else:
        yield from _signature(name, member) if inspect.isroutine(member) else [name]


def _flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, child in action.choices.items():
                yield from _flags(f"{name} {command}", child)
        elif not isinstance(action, argparse._HelpAction):
            yield from (f"{name} {flag}" for flag in action.option_strings or [action.dest.upper()])


def interface():
    """All that a program could reach by a public name, whether or not the manual shows it."""
    lines = set(_flags("la-neuron", build_parser(list(COMMANDS))))
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        lines |= {line for name in names or module.__all__ for line in _member(f"{path}.{name}", getattr(module, name))}
    lines |= {line for name in ("result", "cancel", "done") for line in _member(f"Call.{name}", getattr(Call, name))}
    for kind in KEYWORDS:
        for name, field in kind.model_fields.items():
            lines.add(f"{kind.__name__}.{name}" + ("" if field.is_required() else f"={field.default!r}"))
    lines |= {f"{kind.__name__}.{field.name}" for kind in RETURNED for field in dataclasses.fields(kind)}
    lines |= {f"profile {name}" for name in shipped_profiles()}
    lines |= {f"JSON key {key}" for key in ResultRecord.model_fields}
    app = build_app(Service(ReplicaPlacement([], 1), ServerOptions()))
    for schema in app.openapi()["components"]["schemas"].values():
        lines |= {f"JSON key {key}" for key in schema.get("properties", {})}
    return lines | {f"{method} {route.path}" for route in app.routes for method in route.methods}


def shown(lines, pages=FOR_USERS):
    """Those whose last name, and for a parameter its function's too, the manual has in code font."""
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", " ".join(page.read_text("utf-8") for page in pages), re.DOTALL))
    words = {*re.findall(r"(?<![\w-])--[\w-]+|\w+", code), *re.findall(r"/[\w/.-]*", code)}
    words |= {word.replace("--", "--no-", 1) for word in words} | {
        word[2:].replace("-", "_") for word in words if word[:2] == "--"
    }

    def names(line):
        subject, _, parameter = re.sub(r"(=|\(| is a ).*", "", line).partition(": ")
        last = subject.split()[-1] if "/" in subject else re.split(r"[ .]", subject)[-1]
        if last.startswith("__") and subject.count(".") > 1:  # len(result) shows `__len__`
            last = subject.split(".")[-2]
        return {last} if parameter.startswith("takes ") else {last, parameter} - {""}

    return {line for line in lines if names(line) <= words}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | shown(interface()))))
