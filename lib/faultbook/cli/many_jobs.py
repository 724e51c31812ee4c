"""`faultbook jobs`."""

from typing import Annotated

import typer

from faultbook.cli.flags import AsJson
from faultbook.cli.output import progress, show
from faultbook.errors import FaultbookError


def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Folders of jobs' logs, and saved `sacct --parsable2` output."),
    ],
    as_json: AsJson = False,
) -> int:
    """Triage many jobs: what recurs, which host is bad, and what to do about each job."""
    from faultbook.many_jobs.survey import jobs

    result = jobs(*paths, progress=progress)
    show(result, as_json)
    if any(row.outcome == "failed" for row in result.jobs):
        return 1
    if all(row.unread for row in result.jobs):
        raise FaultbookError("no job could be read")
    return 0
