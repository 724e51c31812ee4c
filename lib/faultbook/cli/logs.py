"""`faultbook triage`."""

from typing import Annotated

import typer

from faultbook.cli.flags import AsJson
from faultbook.cli.output import show_triage


def command(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Logs, folders, globs, dumps; - is stdin.")],
    as_json: AsJson = False,
    hung: Annotated[bool, typer.Option("--hung", help="The job is stuck: judge it by where its log stops.")] = False,
) -> int:
    """Name the first cause of a job's failure, from its logs."""
    return show_triage(paths, as_json, hung=hung)
