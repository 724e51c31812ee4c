"""`faultbook redact`."""

import warnings
from typing import Annotated

import typer

from faultbook.cli.flags import AliasHosts, Force
from faultbook.cli.output import progress


def command(
    notebook: Annotated[str, typer.Argument(metavar="NOTEBOOK")],
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="Where to write the copy.")],
    alias_hosts: AliasHosts = False,
    force: Force = False,
) -> None:
    """Copy a notebook without its secrets, user names and widget state. Images are not scrubbed.

    A secret with neither a known form nor a telling name stays, so read the copy. The limit is 512 MiB.
    """
    from faultbook.reports.used_notebook import redact
    from faultbook.views.account import removed_text

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        removed = redact(notebook, out, alias_hosts=alias_hosts, force=force, progress=progress)
    progress(f"Wrote {out}. {removed_text(removed)}")
    for warning in caught:
        progress(f"Warning: {warning.message}")
