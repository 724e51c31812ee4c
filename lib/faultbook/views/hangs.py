"""The three answers about a hang: which rank, what was it doing, and would more time help."""

import re

from faultbook.records.diagnosis import Finding
from faultbook.records.hangs import CallStack, Hang
from faultbook.views.blocks import Block, Code, Details, Table, Text

_PLUMBING = re.compile(r"/(?:torch|multiprocessing)/|<frozen |runpy\.py|^\?\?:")
_MOST_FRAMES = 8


def _own_frames(stack: CallStack) -> list[str]:
    """Outermost first, as Python prints them, and without torch's own unless they are all there is."""
    own = [frame for at, frame in enumerate(stack.frames) if at == 0 or not _PLUMBING.search(frame)]
    return (own if len(own) > 1 else stack.frames)[::-1]


def _stacks(stacks: list[CallStack]) -> list[Block]:
    """Two stacks are shown from the place where they part."""
    frames = [_own_frames(stack) for stack in stacks]
    shared = next((at for at, level in enumerate(zip(*frames, strict=False)) if len(set(level)) > 1), 0)
    blocks: list[Block] = []
    for stack, own in zip(stacks, frames, strict=True):
        title = f"Stack of rank {stack.rank} at {stack.call}{', which it has since left' * stack.finished}:"
        blocks += [Text(title), Code("\n".join(own[shared:][-_MOST_FRAMES:]))]
    whole = [(Text(f"Rank {stack.rank}"), Code("\n".join(stack.frames[::-1]))) for stack in stacks]
    return [*blocks, Details("Every frame", [block for pair in whole for block in pair])]


def answers(finding: Finding) -> list[Block]:
    hang = finding.hang
    if hang is None or not hang.who:
        return []
    questions = [("Which rank?", hang.who), ("Doing what?", hang.doing), ("Would more time help?", hang.more_time)]
    return [Table([], questions)]


def last_seen(hang: Hang) -> list[Block]:
    printed: list[Block] = [Text("What the job printed before the timeout:"), Code("\n".join(hang.printed))]
    return (printed if hang.printed else []) + (_stacks(hang.stacks) if hang.stacks else [])
