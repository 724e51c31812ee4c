"""What is known about a collective that never finished."""

from typing import Literal

from msgspec import Struct

WAITS = ("collective.timeout", "collective.absent_rank")  # the causes that are reported by ranks that waited
HangVerdict = Literal[
    "absent",  # some ranks never issued it
    "alone",  # a few issued it, and the rest never did
    "late",  # some issued it after the others had given up
    "mismatch",  # ranks issued different calls
    "deadlock",  # ranks wait for each other in different groups
    "stuck",  # it finished on some ranks only
    "all_entered",
    "unclear",
]
CallState = Literal["finished", "waiting", "different", "late", "absent", "unknown"]


class AlikeRanks(Struct):
    """Ranks whose last collectives went alike: a state and a call for each sequence number of the grid."""

    ranks: list[int]
    states: list[CallState]
    calls: list[str]


class Wait(Struct):
    ranks: list[int]
    call: str
    awaited: list[int]  # empty when nobody is known to be missing


class CallStack(Struct):
    rank: int
    call: str
    frames: list[str]  # innermost first
    at_fault: bool
    finished: bool = False  # the stack of the rank's last call, which it has since left


class Hang(Struct, kw_only=True):
    op: str | None = None  # spelt as the sweep spells it: all_reduce, all_gather, ...
    timeout_s: float | None = None
    # The log counts elements and gives no dtype, so the size is a range. The whole buffer, as nccl-tests counts it.
    bytes_low: int | None = None
    bytes_high: int | None = None
    verdict: HangVerdict = "unclear"
    group: str = ""
    seq: int | None = None
    silent: list[int] = []  # members of the group about which there is no evidence
    # The three answers, each a sentence or two.
    who: str = ""
    doing: str = ""
    more_time: str = ""
    explaining_bytes_per_s: float | None = None  # only a link slower than this would use up the timeout
    suggested_timeout_s: int | None = None
    printed: list[str] = []  # what the job printed as the wait began, or during it
    stacks: list[CallStack] = []
    seqs: list[int | None] = []  # the grid's columns; None where the backend gives no number
    rows: list[AlikeRanks] = []
    waits: list[Wait] = []
