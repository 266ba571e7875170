"""Writes docs/reference/commands.md from the commands' own help. Run it after changing a flag."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from la_neuron.cli.main import COMMANDS, build_parser

OUT = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
HEAD = """# Commands

This page lists every flag of `la-neuron`, as `la-neuron COMMAND --help` does. `scripts/write_commands.py` writes it.

A *checkpoint* is the model's weights as Hugging Face stores them. An *artifact* is the folder that `compile` makes from
one. A *bucket profile* [lists the shapes](compiling.md#buckets) that an artifact has graphs for. A switch that is
on by default is turned off by its `--no-` form.
"""
UNNAMED_GROUPS = ("positional arguments", "options")


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from list(commands(child)) or [child]


def row(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    value = "\\|".join(action.choices) if action.choices and not action.metavar else value
    flags = [each for at, each in enumerate(action.option_strings) if not (at and each.startswith("--no-"))]
    meaning = re.sub(r"(?<![\w-])--[a-z][a-z0-9-]*(=\S+)?|</c>", r"`\g<0>`", action.help or "It is ignored")
    return f"| `{' '.join(filter(None, [', '.join(flags), str(value)]))}` | {meaning} |"


def table(actions: list[argparse.Action]) -> str:
    hidden = (argparse._HelpAction, argparse._SubParsersAction)
    rows = [row(each) for each in actions if not isinstance(each, hidden) and each.help != argparse.SUPPRESS]
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows]) if rows else ""


def source() -> str:
    parts, first_shown = [HEAD.rstrip()], dict[str, str]()
    for command in commands(build_parser(list(COMMANDS))):
        name, summary = command.prog.removeprefix("la-neuron "), command.description or ""
        groups = command._action_groups
        own = [action for group in groups if group.title in UNNAMED_GROUPS for action in group._group_actions]
        parts += [f"## {name}", f"`{command.prog}` will {summary}.", table(own)]
        for group in groups:
            if group.title and group.title not in UNNAMED_GROUPS and (rows := table(group._group_actions)):
                title = f"**{group.title[0].upper()}{group.title[1:]}.**"
                if (first := first_shown.setdefault(rows, name)) == name:
                    parts += [f"{title} {group.description or ''}".rstrip(), rows]
                else:
                    parts.append(f"{title} It takes the flags that [{first}](#{first.replace(' ', '-')}) has for this.")
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    OUT.write_text(source(), encoding="utf-8")
