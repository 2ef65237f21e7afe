"""Makes a command's flags and help from the options' declarations, and options from its flags."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from typer.core import TyperCommand

from snugfit.options.declaration import Section, declarations, flag_of
from snugfit.tasks.registry import TASKS

_Command = Callable[..., None]
_T = TypeVar("_T")


def flag(
    text: str,
    *names: str,
    shown: object = None,
    metavar: str | None = None,
    least: int | None = None,
    section: Section | None = None,
) -> Any:
    """`shown` describes a default that depends on the job."""
    text = f"{text}  [default: {shown}]" if shown else text
    return typer.Option(*names, help=text, metavar=metavar, min=least, rich_help_panel=section)


DATA_HELP = (
    "JSON, JSONL, CSV, TSV, Parquet, Excel, CoNLL or text, compressed or not; a folder of them, of "
    "images for each class, or of clips; or a Hugging Face data set's name."
)
Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face name, or the folder of a model, a quantized one, an adapter or a run.",
        metavar="MODEL",
    ),
]
Data = Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")]
Json = Annotated[bool, flag("Write JSON instead of text.", "--json")]
NewFolder = Annotated[Path, flag("A new or empty folder to write to.", metavar="DIR")]
UnusedOut = Annotated[Path | None, flag("Accepted as for train, and not used.", metavar="DIR")]


def with_options(
    kind: Any, only: Container[str] | None = None, without: Container[str] = ()
) -> Callable[[_Command], _Command]:
    """Shows Typer the options of this class in place of a command's `**given`."""
    types, added = {field.name: field.type for field in fields(kind)}, []
    for name, default, declared in declarations(kind):
        if name in without or (only is not None and name not in only):
            continue
        annotation, names = types[name], declared.flags or (flag_of(name),)
        if default == ():
            annotation, default = list[str] | None if declared.repeats else str | None, None
        elif name == "task":
            annotation = Literal[tuple(TASKS)] | None
        elif default is True:
            names = ()
        info = flag(
            declared.help,
            *names,
            shown=declared.shown,
            metavar=declared.metavar,
            section=declared.section,
        )
        annotated = Annotated[annotation, info]  # type: ignore[valid-type]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added.append(inspect.Parameter(name, keyword, default=default, annotation=annotated))

    def decorate(command: _Command) -> _Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return decorate


def options_from(kind: type[_T], given: Mapping[str, Any], **arguments: Any) -> _T:
    lists = {}
    for name, default, declared in declarations(kind):
        if default == () and name in given:
            texts = (given[name] or ()) if declared.repeats else [given[name] or ""]
            lists[name] = tuple(item for text in texts for item in declared.split(text))
    return kind(**{**given, **lists, **arguments})


def model_folder(model: str) -> str:
    """A model may be named by its config.json."""
    path = Path(model)
    return str(path.parent.absolute()) if path.name == "config.json" and path.is_file() else model


class InSections(TyperCommand):
    """Sorts a command's options under headings in its help. Those with no section come first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", *Section)}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else title].append(record)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
