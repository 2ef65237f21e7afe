"""Writes the manual's page of options from the commands' own declarations."""

import re
from pathlib import Path

import typer

from snugfit.cli.app import app
from snugfit.options.declaration import Section

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"
GROUP = typer.main.get_command(app)
CONTEXT = typer.Context(GROUP)
OPENING = """# Options

`snugfit COMMAND --help` prints the same. In a [job file](train.md#job-files) or [in
Python](python.md), an option's name has no dashes before it. The other commands have their own
options listed here, and share `train`'s for the machine, the model and reading data.
"""


def row_of(parameter):
    text, _, shown = parameter.help.partition("  [default: ")
    default = shown.removesuffix("]") or (parameter.default and str(parameter.default)) or ""
    listed = re.search(r"<(.*\|.*)>", parameter.get_help_record(CONTEXT)[0])
    choices = listed and listed[1].replace("|", ", ")
    flags = " or ".join(f"`{name}`" for name in (parameter.opts[0], *parameter.secondary_opts))
    cells = (f"{text} One of {choices}." if choices else text, default.replace("True", "on"))
    return " | ".join(["", flags, *(re.sub(r"--[\w-]+", r"`\g<0>`", c) for c in cells), ""]).strip()


def table(title, rows):
    return "\n".join([f"\n{title}\n", "| Option | Meaning | Default |", "|---|---|---|", *rows, ""])


def page():
    commands = {
        name: [p for p in command.params if p.param_type_name == "option"]
        for name, command in GROUP.commands.items()
    }
    train = commands.pop("train")
    text = OPENING + table("## train", [row_of(p) for p in train if not p.rich_help_panel])
    for section in Section:
        text += table(f"### {section}", [row_of(p) for p in train if p.rich_help_panel == section])
    shared = {*map(row_of, train)}
    for name, options in commands.items():
        if own := [row for row in map(row_of, options) if row not in shared]:
            text += table(f"## {name}", own)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
