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
CODE = re.compile(r"`.*?`|(?<![\w-])--[a-z][a-z0-9-]*(=\S+)?|</c>")
UNNAMED = ("positional arguments", "options")


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from list(commands(child)) or [child]


def entry(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    value = "|".join(action.choices) if action.choices and not action.metavar else value
    flags = [each for at, each in enumerate(action.option_strings) if not (at and each.startswith("--no-"))]
    meaning = CODE.sub(lambda found: f"`{found[0].strip('`')}`", action.help or "it is ignored")
    return f"- `{' '.join(filter(None, [', '.join(flags), str(value)]))}`: {meaning}"


def source() -> str:
    """A flag, or a whole group of them, is described for the first command that has it."""
    parts, first_groups, described = [HEAD.rstrip()], dict[tuple[str, ...], str](), set[str]()
    for command in commands(build_parser(list(COMMANDS))):
        name, summary = command.prog.removeprefix("la-neuron "), command.description or ""
        parts += [f"## {name}", f"`{command.prog}` will {summary}."]
        own = [each for group in command._action_groups if group.title in UNNAMED for each in group._group_actions]
        named = [group for group in command._action_groups if group.title and group.title not in UNNAMED]
        repeated = []
        for title, description, actions in [("", "", own), *map(described_group, named)]:
            entries = {entry(each): each for each in actions if is_shown(each)}
            if title and (first := first_groups.setdefault(tuple(entries), name)) != name:
                repeated.append(f"[{title}](#{first.replace(' ', '-')})")
                continue
            again = [text for text, each in entries.items() if text in described and each.option_strings]
            repeated += [f"`{entries[text].option_strings[0]}`" for text in again]
            if new := [text for text in entries if text not in again]:
                parts += [title and f"**{title}.** {description}".rstrip(), "\n".join(new)]
            described.update(entries)
        parts.append(f"As above: {', '.join(repeated)}." if repeated else "")
    return "\n\n".join(filter(None, parts)) + "\n"


def described_group(group: argparse._ArgumentGroup) -> tuple[str, str, list[argparse.Action]]:
    title = group.title or ""
    return title[:1].upper() + title[1:], group.description or "", group._group_actions


def is_shown(action: argparse.Action) -> bool:
    return not isinstance(action, argparse._HelpAction) and action.help != argparse.SUPPRESS


if __name__ == "__main__":
    OUT.write_text(source(), encoding="utf-8")
