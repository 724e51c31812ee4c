"""Every command, parsed by typer."""

import importlib

import typer

from faultbook.errors import FaultbookError
from faultbook.version import __version__

# Each command's module, which defines `command`: a function, or a Typer for a group.
_COMMANDS = {
    "lab": "workbook",
    "triage": "logs",
    "jobs": "many_jobs",
    "probe": "probes",
    "preflight": "cluster",
    "watch": "watching",
    "stacks": "stack_groups",
    "drill": "drills",
    "postmortem": "account",
    "redact": "redaction",
}


def _version(asked: bool) -> None:
    if asked:
        print(f"faultbook {__version__}")
        raise typer.Exit


def _root(version: bool = typer.Option(False, "--version", callback=_version, help="Show the version.")) -> None:
    """Find out why a distributed PyTorch job failed. Start with `faultbook triage LOG` or `faultbook lab`."""


def _app(first_argument: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in [first_argument] if first_argument in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"faultbook.cli.{_COMMANDS[name]}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def run(arguments: list[str]) -> int:
    try:
        return int(_app(arguments[0])(arguments, prog_name="faultbook", standalone_mode=False) or 0)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        # A usage error. Its class is click's or typer's own copy, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        raise FaultbookError(error.format_message()) from error
