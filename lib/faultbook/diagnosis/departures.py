"""Ranks that ended while the others still needed them. torchrun says nothing of one whose status is 0."""

from collections.abc import Sequence

from faultbook.inputs.clues import Clue
from faultbook.records.diagnosis import Event

_SOON_S = 60  # a peer's loss is noticed within this


def _table(events: Sequence[Event]) -> list[Clue]:
    """torchrun's rows, if it would have listed every worker that was left.

    It leaves out one that it stopped, if that exited with 0, and before 2.10 all that it stopped.
    """
    rows = [event for event in events if isinstance(event, Clue) and event.marks == "table_row"]
    stopped = {event.fields.get("pid") for event in events if event.signature == "launcher.closing"}
    is_whole = any("root" in row.fields for row in rows) and stopped <= {row.fields.get("pid") for row in rows}
    return rows if is_whole else []


def ranks_in_table(events: Sequence[Event]) -> set[int | None]:
    return {row.rank for row in _table(events)}


def _exiting(events: Sequence[Event], complaint: Event) -> dict[int, Event]:
    """By rank, torch's warning at exit, where that is its last line. Of a node's ranks only the first warns."""
    last = {event.rank: event for event in events if event.source == complaint.source}
    return {
        rank: event
        for rank, event in last.items()
        if rank is not None and event.signature == "peer.exiting" and (event.line or 0) < (complaint.line or 0)
    }


def ended_well(events: Sequence[Event], complaint: Event) -> dict[int, Event]:
    """The ranks that had left by then and that torchrun does not list as failed, each with a line that shows it."""
    rows = _table(events)
    listed, heard = {row.rank for row in rows}, {event.rank for event in events}
    # A node's ranks are numbered without a gap. A paste that has none of torchrun's signals may have lost them.
    shows_signals = any(event.signature == "launcher.closing" for event in events)
    gaps = {
        rank: row
        for row in rows
        if row.rank is not None and row.local_rank and shows_signals
        for rank in range(max(row.rank - row.local_rank, 0), row.rank)
        if rank not in heard
    }
    return gaps | {rank: line for rank, line in _exiting(events, complaint).items() if rows and rank not in listed}


def just_exited(events: Sequence[Event], complaint: Event) -> dict[int, Event]:
    """The ranks that began to exit just before it, with any status."""
    found = _exiting(events, complaint).items()
    return {rank: line for rank, line in found if line.time and 0 <= (complaint.time or 0) - line.time <= _SOON_S}
