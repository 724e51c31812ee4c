"""The stacks of a job's ranks: the odd one out first."""

from collections import Counter
from collections.abc import Sequence

from faultbook.diagnosis.user_code import is_users
from faultbook.records.live import Frame, Stack, StackGroup, Stacks
from faultbook.units import capitalised, listed, ranks_text
from faultbook.views.blocks import Banner, Block, Code, Heading, Items, Text
from faultbook.views.checks import fix_list

_MOST_GROUPS, _MOST_FRAMES = 8, 14


def _short(file: str) -> str:
    return file.rpartition("-packages/")[2]


def _place(frames: Sequence[Frame]) -> str:
    """The innermost line of the job's own code."""
    own = [frame for frame in frames if is_users(frame.file)]
    frame = (own or frames)[0]
    return f"`{frame.name}` ({frame.file.rpartition('/')[2]}:{frame.line})"


def _who(group: StackGroup) -> str:
    if len(group.ranks) == len(group.pids):
        return ranks_text(group.ranks)
    return f"process{'es' * (len(group.pids) > 1)} {listed(group.pids)}"


def _where(group: StackGroup) -> str:
    call = group.call
    inside = f"`{call}`, called from " if call else ""
    return f"{_who(group)} {'is' if len(group.pids) == 1 else 'are'} in {inside}{_place(group.frames)}"


def verdict(stacks: Stacks) -> str:
    odd = [group for group in stacks.groups if group.odd]
    if not stacks.groups:
        return f"No stack could be read{f': {stacks.unread[0].problem}' if stacks.unread else ''}"
    if len(stacks.groups) == 1:
        return capitalised(_where(stacks.groups[0]))
    if not odd and len(stacks.groups) == 2:
        return capitalised(", and ".join(map(_where, stacks.groups)))
    if not odd:
        return f"The ranks are at {len(stacks.groups)} different places, and none stands out"
    if len(odd) == 1:
        return capitalised(_where(odd[0]))
    usual = next(group for group in stacks.groups if not group.odd)
    return f"{sum(len(group.pids) for group in odd)} ranks are not where the other {len(usual.pids)} are"


def _banner(stacks: Stacks) -> Banner:
    usual = [group for group in stacks.groups if not group.odd]
    if len(usual) < len(stacks.groups):
        return Banner("bad", "odd one out", verdict(stacks), f"{capitalised(_where(usual[-1]))}.")
    if len(usual) == 1 and len(usual[0].pids) > 1:
        waits = bool(usual[0].call)
        reason = "They wait for a rank that is not shown, or for the network." * waits
        return Banner("neutral", "all alike", verdict(stacks), reason)
    return Banner("neutral", "stacks" if usual else "not measured", verdict(stacks))


def _code(frames: Sequence[Frame], whole: bool) -> Code:
    lines = [f"{frame.name} ({_short(frame.file)}:{frame.line})" for frame in frames]
    if not whole and len(lines) > _MOST_FRAMES:
        lines[_MOST_FRAMES - 5 : -4] = [f"... {len(lines) - _MOST_FRAMES + 1} more calls (--json has all)"]
    return Code("\n".join(lines))


def _doing(worker: Stack) -> str:
    return f"in {_place(worker.fetching)}" if worker.fetching else "idle"


def _workers(workers: Sequence[Stack]) -> list[Block]:
    """Summed up by the dataset's line that they are at. A rank that waits for data is held up there."""
    items = []
    for doing, count in Counter(map(_doing, workers)).most_common(_MOST_GROUPS):
        ranks = [worker.rank for worker in workers if worker.rank is not None and _doing(worker) == doing]
        items.append((f"{count} {doing}{f', for {ranks_text(ranks)}' if ranks else ''}", ""))
    return [Heading("DataLoader workers"), Items(items)] if items else []


def blocks(stacks: Stacks, whole: bool = False) -> list[Block]:
    page: list[Block] = [_banner(stacks)]
    groups = sorted(stacks.groups, key=lambda group: not group.odd)
    if not whole and len(groups) > _MOST_GROUPS:
        page.append(Text(f"{_MOST_GROUPS} of {len(groups)} places are shown; --json has all.", muted=True))
        groups[_MOST_GROUPS - 1 : -1] = []
    for group in groups:
        pid = f" (pid {group.pids[0]})" if len(group.pids) == len(group.ranks) == 1 else ""
        page += [Heading(f"{capitalised(_who(group))}{pid}, innermost call first"), _code(group.frames, whole)]
    page += _workers(stacks.workers)
    if stacks.unread:
        names = [
            f"{'Process' if s.rank is None else f'Rank {s.rank}, pid'} {s.pid}: {s.problem}" for s in stacks.unread
        ]
        page += [Heading("Not read"), Items([(name, "") for name in names])]
    if stacks.fixes:
        page += [Heading("To allow ptrace"), fix_list(stacks.fixes, ordered=False)]
    seen = sum(len(group.pids) for group in stacks.groups) + len(stacks.unread)
    if stacks.world_size and stacks.world_size > seen:
        page.append(
            Text(f"Only {seen} of {stacks.world_size:,} ranks are here. The others ended, or run on other nodes.")
        )
    return page
