"""`faultbook preflight`."""

from inspect import Parameter
from typing import Annotated, Any

import typer

from faultbook.classes import class_names
from faultbook.cli.output import progress, show
from faultbook.cli.probes import give_flags
from faultbook.cluster.session import OPTIONS, preflight
from faultbook.records.checks import Checks

_Merge = Annotated[bool, typer.Option("--merge", help="Measure nothing: report from the files in --out.")]


def command(require: str, merge: bool, as_json: bool, **given: Any) -> int:
    """Find the bad node before the job does. Run it alone, under srun, or as `torchrun ... -m faultbook preflight`.

    It takes every probe's options, such as --ranks and --workers. Each defaults to its variable: FAULTBOOK_RANKS.
    """
    required = class_names(require)

    def report(result: Checks) -> None:
        show(result, as_json)
        for reason in result.objections(required)[len(result.objections()) :] if as_json else ():
            progress(reason)

    result = preflight(require=required, merge=merge, progress=progress, report=report, **given)
    # A task of srun has no checks when it leaves the verdict to task 0.
    return 1 if result.checks and result.objections(required) else 0


give_flags(command, OPTIONS, Parameter("merge", Parameter.KEYWORD_ONLY, default=False, annotation=_Merge))
