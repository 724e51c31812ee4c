"""Many jobs as a page: the suspect hosts, the faults that recur, and a row for each job."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from faultbook.cluster.hostlists import hosts_text
from faultbook.records.jobs import Fault, JobRow, Jobs, SuspectHost
from faultbook.units import counted, listed, ranks_text
from faultbook.views.blocks import Badge, Banner, Block, Code, Details, Heading, Items, Picture, Table, Text, Tone
from faultbook.views.figures import BLUE, GREY, RED, SKY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_SHOWN, _FAULTS_SHOWN, _HOSTS_DRAWN, _CAUSES_DRAWN = 60, 12, 24, 14
_TONES: dict[str, Tone] = {"failed": "bad", "finished": "good", "no_end": "neutral"}


def blocks(result: Jobs) -> list[Block]:
    return [*verdict(result), *suspects(result), *faults(result), *table(result)]


def verdict(result: Jobs) -> list[Block]:
    failed = [row for row in result.jobs if row.outcome == "failed"]
    unread = sum(row.tells_nothing for row in result.jobs)
    finished = sum(row.outcome == "finished" for row in result.jobs)
    others = {"finished": finished, "with no end in the log": len(result.jobs) - len(failed) - finished - unread}
    counts = [f"{count:,} {words}" for words, count in (others | {"unreadable": unread}).items() if count]
    actions = Counter(row.action for row in failed).most_common()
    text = f"The others: {', '.join(counts)}. " if counts and failed else ""
    text += f"Next steps: {', '.join(f'`{action}` for {count:,}' for action, count in actions)}." if failed else ""
    if failed:
        banner = Banner("bad", "failed", f"{len(failed):,} of {counted(len(result.jobs), 'job')} failed", text)
    elif finished == len(result.jobs):
        banner = Banner("good", "finished", f"{finished:,} of {counted(finished, 'job')} finished")
    elif unread == len(result.jobs):
        banner = Banner("warn", "not read", "No job could be read")
    else:
        banner = Banner("neutral", "no end", "No log shows a failure", f"Of the jobs: {', '.join(counts)}.")
    return [banner, *(Text(note, muted=True) for note in result.notes)]


def suspects(result: Jobs) -> list[Block]:
    page: list[Block] = [Heading("Suspect hosts")]
    if not result.host_counts:
        return [*page, Text("No log names its nodes, so the hosts could not be compared.")]
    if result.suspect_hosts:
        columns = ["Host", "Its jobs that failed", "Other jobs that failed", "Why"]
        page += [
            Table(columns, [_suspect_row(suspect) for suspect in result.suspect_hosts]),
            Text("The counts are of failures that a machine can cause. To test these hosts beside sound ones:"),
            Code(result.preflight),
        ]
    else:
        page.append(Text("None. No hardware fault names a host, and no host's jobs fail more than chance explains."))
    return page + _host_picture(result)


def _suspect_row(suspect: SuspectHost) -> list[str]:
    elsewhere = f"{suspect.failed_elsewhere:,} of {suspect.total_elsewhere:,}"
    return [suspect.host, f"{suspect.failed:,} of {suspect.total:,}", elsewhere, suspect.why]


def _host_picture(result: Jobs) -> list[Block]:
    names = [suspect.host for suspect in result.suspect_hosts]
    counts = sorted(result.host_counts, key=lambda c: (c.host not in names, -c.failed, -c.failed_otherwise))
    counts = counts[:_HOSTS_DRAWN]

    def draw(figure: "Figure") -> None:
        axes, places = figure.subplots(), range(len(counts))
        machine = [count.failed for count in counts]
        failed = [count.failed + count.failed_otherwise for count in counts]
        axes.barh(places, machine, color=RED, label="failed: a machine can cause it")
        own = [count.failed_otherwise for count in counts]
        axes.barh(places, own, left=machine, color=SKY, hatch="//", edgecolor="white", label="failed otherwise")
        rest = [count.total - before for count, before in zip(counts, failed, strict=True)]
        axes.barh(places, rest, left=failed, color="white", edgecolor=GREY, label="showed no failure")
        axes.set_yticks(places, [f"{count.host} (suspect)" if count.host in names else count.host for count in counts])
        axes.set(xlabel="Jobs that ran on the host", ylim=(len(counts) - 0.4, -0.6))
        axes.locator_params(axis="x", integer=True)
        figure.legend(loc="outside lower center", ncols=3)

    title = f"Suspect: {listed(names, 4)}" if names else "No host stands out"
    if len(counts) < len(result.host_counts):
        title += f" (the {len(counts)} of {len(result.host_counts):,} hosts with the most failures)"
    caption = "On a sound cluster the solid part is about the same share of every bar."
    return [Picture(title, draw, caption, height=1.5 + 0.21 * len(counts))]


def faults(result: Jobs) -> list[Block]:
    if not result.faults:
        return []
    with_hours = any(fault.gpu_hours is not None for fault in result.faults)
    columns = ["Jobs", "Cause", "First seen", "Last seen", *["GPU hours"] * with_hours, "The latest"]
    rows = [_fault_row(fault, with_hours) for fault in result.faults]
    page: list[Block] = [Heading("What recurs"), Table(columns, rows[:_FAULTS_SHOWN])]
    if rest := rows[_FAULTS_SHOWN:]:
        page.append(Details(counted(len(rest), "rarer fault"), [Table(columns, rest)], in_text=True))
    return page + _time_picture(result.jobs)


def _fault_row(fault: Fault, with_hours: bool) -> list[str]:
    hours = "" if fault.gpu_hours is None else f"{fault.gpu_hours:,.0f}"
    seen = ["" if time is None else f"{_utc(time):%Y-%m-%d %H:%M}" for time in (fault.first_seen, fault.last_seen)]
    return [f"{len(fault.jobs):,}", fault.cause, *seen, *[hours] * with_hours, f"{fault.jobs[-1]}: {fault.summary}"]


def _utc(time: float) -> datetime:
    return datetime.fromtimestamp(time, timezone.utc)


def _cause_text(row: JobRow) -> str:
    return f"{row.cause} ({row.reason})" if row.reason else row.cause or ""


def _time_picture(jobs: Sequence[JobRow]) -> list[Block]:
    times: dict[str, list[tuple[float, bool]]] = {}
    for row in jobs:
        if row.cause and row.time is not None:
            times.setdefault(_cause_text(row), []).append((row.time, row.time_is_of_file))
    causes = sorted(times, key=lambda cause: -len(times[cause]))[:_CAUSES_DRAWN]
    if not causes:
        return []

    def draw(figure: "Figure") -> None:
        from matplotlib import dates

        axes = figure.subplots()
        for place, cause in enumerate(causes):
            for of_file, colour, marker in ((False, BLUE, "o"), (True, GREY, "x")):
                days = dates.date2num([_utc(time) for time, kind in times[cause] if kind == of_file])
                axes.plot(days, [place] * len(days), marker, color=colour, alpha=0.7)
        axes.set_yticks(range(len(causes)), [f"{cause}: {len(times[cause]):,}" for cause in causes])
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        axes.set(xlabel="When the job ended", ylim=(len(causes) - 0.5, -0.5))
        axes.grid(axis="y")

    title = f"The most frequent failure is {causes[0]}, in {counted(len(times[causes[0]]), 'job')}"
    caption = "Each dot is a job. A cause that begins on one day points to what changed on that day."
    if any(row.cause and row.time_is_of_file for row in jobs):
        caption += " A grey cross is at the time of the job's file, which may only be when that was copied."
    return [Picture(title, draw, caption, height=1.4 + 0.28 * len(causes))]


def table(result: Jobs) -> list[Block]:
    columns = ["Job", "Outcome", "Cause", "At fault", "Nodes", "Action"]
    rows = [_job_row(row) for row in result.jobs]
    page: list[Block] = [Heading("The jobs"), Table(columns, rows[:_ROWS_SHOWN])]
    if rest := rows[_ROWS_SHOWN:]:
        page.append(Details(counted(len(rest), "more job"), [Table(columns, rest)], in_text=True))
    if unread := [(f"{row.name}: {row.unread}", "") for row in result.jobs if row.unread]:
        page += [Heading("Not read"), Items(unread)]
    return page


def _warned(row: JobRow) -> str:
    return f"warning: {listed(row.warnings, 2)}" if row.warnings and not row.cause else ""


def _job_row(row: JobRow) -> list[str | Badge]:
    outcome = Badge("warn", "not read") if row.unread else Badge(_TONES[row.outcome], row.outcome.replace("_", " "))
    cause = f"{_cause_text(row)}, {row.confidence}" if row.cause else _warned(row)
    where = " of ".join(filter(None, [ranks_text(row.ranks, 3) if row.ranks else "", listed(row.hosts, 2)]))
    return [row.name, outcome, cause, where, hosts_text(row.nodes, 2), row.action or ""]


def label(row: JobRow) -> str:
    """One line, for a list to choose from."""
    what = _cause_text(row) or ("not read" if row.unread else row.outcome.replace("_", " "))
    return ", ".join(filter(None, [f"{row.name}: {what}", _warned(row), hosts_text(row.nodes, 2), row.action]))
