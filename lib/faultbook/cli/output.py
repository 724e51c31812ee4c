"""What all commands share: results go to stdout, progress to stderr."""

import os
import shutil
import sys

from faultbook.records.base import Result


def progress(message: str) -> None:
    from faultbook.views.blocks import printable

    print(printable(message), file=sys.stderr, flush=True)


def _page(result: Result) -> str:
    from faultbook.views import results, text

    page = text.render(results.blocks(result), min(shutil.get_terminal_size((110, 0)).columns, 120))
    encoding = sys.stdout.encoding or "utf-8"
    return page.encode(encoding, "replace").decode(encoding)


def show(result: Result, as_json: bool) -> None:
    try:
        print(result.to_json() if as_json else _page(result), flush=True)
    except BrokenPipeError:  # a reader such as `head` has had enough, which must not change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_triage(paths: list[str], as_json: bool, *, hung: bool = False) -> int:
    from faultbook.diagnosis.pipeline import triage

    diagnosis = triage(*paths, progress=progress, hung=hung)
    show(diagnosis, as_json)
    return 1 if diagnosis.findings else 0
