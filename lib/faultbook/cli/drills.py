"""`faultbook drill`."""

from pathlib import Path
from typing import Annotated

import typer

from faultbook.cli.flags import AsJson
from faultbook.cli.output import progress, show
from faultbook.errors import FaultbookError


def command(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="A name from --list.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the drills, and run none.")] = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Keep each run's log and recorder dumps.")] = None,
    script: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run your edit of the job in place of the fix. --out keeps one.")
    ] = None,
    as_json: AsJson = False,
) -> int:
    """Run a small job that fails, then the same job with its fix."""
    from faultbook.drills.registry import summaries
    from faultbook.drills.runner import drill
    from faultbook.records.drills import DrillList

    if listing:
        if name is not None or out is not None or script is not None:
            raise FaultbookError("--list takes no NAME and no --out or --script")
        show(DrillList(drills=[summary.name for summary in summaries()], summaries=summaries()), as_json)
        return 0
    if name is None:
        raise FaultbookError("name a drill: `faultbook drill --list` shows them")
    try:
        text = None if script is None else Path(script).expanduser().read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise FaultbookError(f"cannot read {script}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error
    result = drill(name, out=out, script=text, progress=progress)
    show(result, as_json)
    return 1 if result.surprises or result.fixed.returncode else 0
