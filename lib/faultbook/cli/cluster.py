"""`faultbook preflight`."""

from typing import Annotated

import typer

from faultbook.classes import class_names
from faultbook.cli.flags import AsJson, Require
from faultbook.cli.output import progress, show
from faultbook.cluster.session import OPTIONS, preflight
from faultbook.records.checks import Checks

_HELP = {option.name: option.help for option in OPTIONS}


def command(
    path: Annotated[str | None, typer.Option(metavar="DIR", help=_HELP["path"])] = None,
    require: Require = "",
    max_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help=_HELP["max_bytes"])] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help=_HELP["out"])] = None,
    expect: Annotated[str | None, typer.Option(metavar="HOSTS", help=_HELP["expect"])] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Measure nothing: report from the files in --out.")] = False,
    timeout: Annotated[str | None, typer.Option(metavar="SECONDS", help=_HELP["timeout"])] = None,
    as_json: AsJson = False,
) -> int:
    """Find the bad node before the job does. Run it alone, under srun, or as `torchrun ... -m faultbook preflight`."""
    required = class_names(require)

    def report(result: Checks) -> None:
        show(result, as_json)
        for reason in result.objections(required)[len(result.objections()) :] if as_json else ():
            progress(reason)

    result = preflight(
        path=path,
        require=required,
        max_bytes=max_bytes,
        out=out,
        expect=expect,
        timeout=timeout,
        merge=merge,
        progress=progress,
        report=report,
    )
    # A task of srun has no checks when it leaves the verdict to task 0.
    return 1 if result.checks and result.objections(required) else 0
