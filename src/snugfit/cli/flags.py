"""Makes a command's flags and help from the options' declarations, and options from its flags."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from typer.core import TyperCommand

from snugfit.cli.other_spellings import respelt_arguments
from snugfit.display import output
from snugfit.errors import UsageError
from snugfit.options.building import options_for
from snugfit.options.declaration import Section, declarations, flag_of
from snugfit.tasks.registry import TASKS

_Command = Callable[..., None]
_T = TypeVar("_T")
_CONTEXT, _SWITCHED_OFF = "context", "snugfit.switched_off"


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
_MODEL_HELP = "A Hugging Face name, or the folder of a model, a quantized one, an adapter or a run."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
Data = Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")]
JobModel = Annotated[str | None, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
JobData = Annotated[
    list[Path] | None, typer.Argument(help=f"{DATA_HELP} Several are mixed.", metavar="DATA...")
]
_JobFile = Annotated[
    Path | None,
    flag("A YAML file of options, or an earlier run. Flags go on top of it.", metavar="FILE"),
]
Json = Annotated[bool, flag("Write JSON instead of text.", "--json")]
NewFolder = Annotated[Path, flag("A new or empty folder to write to.", metavar="DIR")]
UnusedOut = Annotated[Path | None, flag("Accepted as for train, and not used.", metavar="DIR")]


def with_options(
    kind: Any,
    only: Container[str] | None = None,
    without: Container[str] = (),
    job_file: bool = False,
) -> Callable[[_Command], _Command]:
    """Shows Typer the options of this class in place of a command's `**given`."""
    types, keyword = (
        {field.name: field.type for field in fields(kind)},
        inspect.Parameter.KEYWORD_ONLY,
    )
    added = [inspect.Parameter(_CONTEXT, keyword, annotation=typer.Context)]
    if job_file:
        added.append(inspect.Parameter("config", keyword, default=None, annotation=_JobFile))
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
        added.append(inspect.Parameter(name, keyword, default=default, annotation=annotated))

    def decorate(command: _Command) -> _Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return command

    return decorate


def options_from(kind: type[_T], given: Mapping[str, Any], **arguments: Any) -> _T:
    """Only what was typed counts, so that a job file can give the rest."""
    context = given[_CONTEXT]
    typed: dict[str, Any] = {}
    for name, default, declared in declarations(kind):
        if name in context.meta[_SWITCHED_OFF]:
            typed[name] = False
        if name not in given or context.get_parameter_source(name).name != "COMMANDLINE":
            continue
        typed[name] = given[name]
        if default == ():
            texts = given[name] if declared.repeats else [given[name]]
            typed[name] = [item for text in texts for item in declared.split(text)]
    if given.get("config") is None:
        require_given(given, {"argument 'MODEL'": arguments["model"]})
    arguments = {name: value for name, value in arguments.items() if value != []}
    return options_for(kind, typed | arguments, "The command", given.get("config"))


def require_given(given: Mapping[str, Any], values: Mapping[str, object]) -> None:
    """Fails as Typer would if one is missing, since only a job file could have given it."""
    for title in (title for title, value in values.items() if value is None):
        given[_CONTEXT].fail(f"Missing {title}.")


def model_folder(model: str) -> str:
    """A model may be named by its config.json."""
    path = Path(model)
    return str(path.parent.absolute()) if path.name == "config.json" and path.is_file() else model


class InSections(TyperCommand):
    """Sorts a command's options under headings in its help. Those with no section come first.

    It also takes flags as other tools spell them.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            respelt, ctx.meta[_SWITCHED_OFF] = respelt_arguments(args, self.get_params(ctx))
        except UsageError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, respelt)

    def invoke(self, ctx: Any) -> Any:
        with output.waiting("Starting"):
            return super().invoke(ctx)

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
