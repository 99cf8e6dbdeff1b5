"""Writes docs/settings.md from the configs' fields and the commands' parsers. `make docs` runs it."""

import dataclasses
import re
from pathlib import Path

from mimo_bridge.sft.options import TrainOptions
from mimo_loader import DatasetConfig, LoaderConfig, ModuleParallelism, OrderConfig, WorkerConfig
from mimo_loader.cli import main as cli
from mimo_loader.cli.flags import flag_name, flags_of
from mimo_loader.config.base import types_in

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
MARK = "<!-- `make docs` writes the rest of this page from the code. -->\n"
SECTIONS = {
    "The top level": LoaderConfig,
    "`dataset`": DatasetConfig,
    "`order`": OrderConfig,
    "`workers`": WorkerConfig,
    "Each module under `layout`": ModuleParallelism,
    "`train`, for mimo-sft": TrainOptions,
}


def table(head, rows):
    cells = [[re.sub(r"([|<$])", r"\\\1", cell) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *cells])


def sentence(help):
    return help.replace("%%", "%")[0].upper() + help.replace("%%", "%")[1:] + "."


def meaning_and_default(help):
    meaning, default = re.fullmatch(r"(.*?)(?: \(([^()]*)\))?", help).groups()
    return sentence(meaning), default or ""


def key_row(field, is_switch):
    meaning, default = meaning_and_default(field.metadata["help"])
    if choices := [f"`{own}`" for own in types_in(field.type) if isinstance(own, str)]:
        meaning += f" Values: {', '.join(choices)}."
    if field.default is field.default_factory is dataclasses.MISSING:
        default = "required"
    elif isinstance(field.default, bool):
        default = str(field.default).lower()
    elif isinstance(field.default, int) and field.name.endswith("_bytes"):
        default = f"{field.default / 2**30:g} GiB"
    elif field.default not in (None, (), dataclasses.MISSING):
        default = f"`{field.default}`"
    flags = [field.metadata.get("name") or flag_name(field.name)] if "is_flag" in field.metadata else []
    if flags and is_switch and field.type in (bool, bool | None):
        flags.append(flags[0].replace("--", "--no-"))
    return [f"`{field.name}`", ", ".join(f"`{flag}`" for flag in flags), default, meaning]


def flag_rows(actions):
    for action in actions:
        name = action.option_strings[0] if action.option_strings else "|".join(action.choices)
        meaning, default = meaning_and_default(action.help)
        yield [f"`{' '.join(filter(None, [name, action.metavar]))}`", default, meaning]


def generated():
    parts = []
    for title, kind in SECTIONS.items():
        rows = [key_row(field, kind is not TrainOptions) for field in dataclasses.fields(kind)]
        where = "" if kind is TrainOptions else f"In Python, these are the arguments of `{kind.__name__}`.\n\n"
        parts.append(f"## {title}\n\n{where}{table(['Key', 'Flag', 'Default', 'Meaning'], rows)}")

    commands = cli.make_parser()._subparsers._group_actions[0].choices
    keys = {field.metadata.get("name") or flag_name(field.name) for field in flags_of(LoaderConfig).values()}
    shared = [own for own in commands["plan"]._action_groups[-1]._group_actions if own.option_strings[0] not in keys]
    head = ["Flag", "Default", "Meaning"]
    parts.append(f"## Flags of every command\n\n{table(head, flag_rows(shared))}")
    for name, command in commands.items():
        own = [*command._positionals._group_actions, *command._optionals._group_actions[1:]]  # but --help
        parts.append(f"## `mimo-loader {name}`\n\n{command.description}\n\n{table(head, flag_rows(own))}")
    return "\n" + "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + generated())
