"""`faultbook probe CLASS`, with the options that each probe declares."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from faultbook import probes
from faultbook.classes import all_classes, class_names
from faultbook.cli.flags import AsJson, Require
from faultbook.cli.output import progress, show
from faultbook.options import Option
from faultbook.records.checks import Checks

_METAVARS = {"count": "N", "size": "SIZE", "seconds": "SECONDS", "text": "TEXT", "path": "PATH"}


def _flag_for(option: Option) -> Parameter:
    flag = f"--{option.name.replace('_', '-')}"
    if option.kind == "flag":
        annotation: Any = Annotated[bool | None, typer.Option(flag, help=option.help)]
    else:
        default = "" if option.default is None else f" Default: {option.spelt(option.default)}."
        metavar = "|".join(option.choices) or _METAVARS[option.kind]
        annotation = Annotated[str | None, typer.Option(flag, metavar=metavar, help=option.help + default)]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def give_flags(command: Callable[..., int], options: Sequence[Option], *more: Parameter) -> None:
    """Make typer see a flag for each option, and those that every command with a gate has."""
    parameters = [
        Parameter("require", Parameter.KEYWORD_ONLY, default="", annotation=Require),
        Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=AsJson),
        *more,
        *map(_flag_for, options),
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def checks_command(options: Sequence[Option], measure: Callable[..., Checks]) -> Callable[..., int]:
    """A command with a flag for each option. It prints the checks, and its status is the gate's."""

    def command(require: str, as_json: bool, **given: Any) -> int:
        required = class_names(require)
        result = measure(progress=progress, **given)
        show(result, as_json)
        objections = result.objections(required)
        for reason in objections[len(result.objections()) :]:
            progress(reason)
        return 1 if objections else 0

    give_flags(command, options)
    return command


def _group() -> typer.Typer:
    group = typer.Typer(help="Measure this machine for one class of failure.")
    for name, each in all_classes().items():
        module = each.probe()
        run = checks_command(module.OPTIONS, lambda name=name, **given: probes.probe(name, **given))
        group.command(name, help=module.__doc__)(run)
    return group


command = _group()
