"""All that programs may depend on. `interface.txt` may gain names and options, and lose none."""

import dataclasses
import enum
import functools
import inspect
from pathlib import Path

import typer
from typer.testing import CliRunner

import snugfit
from snugfit.cli.app import app


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature([p for p in bare if p.name not in ("self", "cls")]))


def library():
    for name in snugfit.__all__:
        item = getattr(snugfit, name)
        if not inspect.isclass(item):
            yield name + signature(item)
        elif issubclass(item, enum.Enum):
            yield from (f"{name}.{member.name}" for member in item)
        elif issubclass(item, Exception):
            yield f"{name} < {item.__base__.__name__}"
        elif name in ("Graph", "Plan"):
            # The manual lists which of their members are public.
            yield name
        else:
            is_result = dataclasses.is_dataclass(item) and not name.endswith("Config")
            yield name + ("" if is_result else signature(item))
            fields = dataclasses.fields(item) if is_result else ()
            yield from (f"{name}.{field.name}" for field in fields if field.name[0] != "_")
            for key, member in vars(item).items():
                if callable(member := getattr(member, "__func__", member)):
                    if key[0] != "_" or key == "__call__":
                        yield f"{name}.{key}{signature(member)}"
                elif isinstance(member, property) and key[0] != "_":
                    yield f"{name}.{key}"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield f"snugfit {name} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


def test_the_public_names_and_the_commands_flags_are_those_that_are_kept():
    kept = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert sorted([*library(), *commands()]) == kept


@functools.cache
def help_of(*command):
    return CliRunner().invoke(app, [*command, "--help"]).stdout


def test_help_shows_every_option_whole():
    listing = help_of()
    assert "...\n" not in listing.partition("Commands:")[2]
    for line in commands():
        _, name, flag, *_ = line.split()
        assert flag in help_of(name) or not flag.startswith("-")
