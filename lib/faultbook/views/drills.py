"""A drill: whether it went as described, each run's outcome, the job with its fix, and what triage made of it."""

import signal

from faultbook.records.drills import Drill, DrillList, Run
from faultbook.units import duration_text, ranks_text
from faultbook.views.blocks import Badge, Banner, Block, Code, Details, Heading, Items, Quote, Table, Text

_MOST_EVIDENCE, _MOST_LOG_CHARACTERS = 4, 2000


def _banner(result: Drill) -> Banner:
    if result.surprises:
        title = f"`{result.name}` ({result.fidelity}) did not behave as described"
        return Banner("bad", "surprise", title, " ".join(result.surprises))
    if result.edited:
        outcome = _outcome(result.fixed)
        text = f"In it, triage finds {_reading(result.fixed)}. The original failed with `{result.cause}`."
        return Banner(outcome.tone, result.fidelity, f"Your version of `{result.name}` {outcome.text}", text)
    title = f"`{result.name}` failed with `{result.cause}`, and the fix cured it"
    return Banner("good" if result.fidelity == "real" else "warn", result.fidelity, title, result.description)


def _outcome(run: Run) -> Badge:
    if not run.returncode:
        return Badge("good", "succeeded")
    names = {-number: number.name for number in signal.Signals}
    return Badge("bad", f"failed ({names.get(run.returncode, f'status {run.returncode}')})")


def _reading(run: Run) -> str:
    if not run.findings:
        return "no failure"
    first = run.findings[0]
    return ", ".join([f"`{first.cause}`", first.confidence, *([ranks_text(first.ranks)] if first.ranks else [])])


def _lines(diff: str) -> Code:
    return Code("\n".join(line for line in diff.splitlines()[2:] if not line.startswith("@@")), diff=True)


def _change(label: str, run: Run, diff: str) -> list[Block]:
    heading = Heading(f"{label}: {run.change[:1].lower()}{run.change[1:]}" if run.change else label)
    return [heading, *([Text(run.why)] if run.why else []), _lines(diff)]


def _failure(run: Run) -> list[Block]:
    if not run.findings:
        return []
    first = run.findings[0]
    lines = sorted(first.evidence[:_MOST_EVIDENCE], key=lambda line: (line.source, line.line or 0))
    return [Heading("What triage read in the broken run"), Text(first.summary), Quote(lines)]


def _drill(result: Drill) -> list[Block]:
    runs = result.runs
    rows: list[list[str | Badge]] = [
        [name, _outcome(run), duration_text(run.seconds) if run.seconds else "", _reading(run), run.change or "None"]
        for name, run in runs.items()
    ]
    page: list[Block] = [_banner(result), Table(["Run", "Outcome", "Took", "Triage", "Change"], rows)]
    if result.edited:
        page.append(_lines(result.diff) if result.diff else Text("Your version is the same as the original."))
        page += [Heading("What your version printed"), Code(result.fixed.log[-_MOST_LOG_CHARACTERS:] or "Nothing.")]
    else:
        page += _change("The job, and its fix", result.fixed, result.diff)
    if result.notes:
        page.append(Text(" ".join(result.notes), muted=result.fidelity == "real"))
    for run in result.attempts:
        page += _change("Tried in vain" if run.returncode else "Tried", run, run.diff)
    page += _failure(result.broken)
    page += [Details(f"Log: {name}", [Code(run.log)], in_text=bool(result.surprises)) for name, run in runs.items()]
    if result.broken.folder:
        folders = [(f"`{run.folder}`", "") for run in runs.values()]
        page += [Heading("Kept, for `faultbook triage`"), Items(folders)]
    return page


def blocks(result: Drill | DrillList) -> list[Block]:
    if isinstance(result, Drill):
        return _drill(result)
    rows = [(f"`{summary.name}`", f"`{summary.cause}`", summary.description) for summary in result.summaries]
    return [Table(["Drill", "Cause", "What happens"], rows)]
