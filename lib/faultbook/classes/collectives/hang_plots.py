"""The pictures of a hang: each rank's last calls, and who waits for whom."""

import math
from typing import TYPE_CHECKING

from faultbook.records.diagnosis import Finding
from faultbook.records.hangs import AlikeRanks, CallState, Hang, Wait
from faultbook.units import ranks_text
from faultbook.views.blocks import Block, Details, Picture, Table, printable
from faultbook.views.figures import GREY, ORANGE, PURPLE, RED, SKY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Each state's word, fill, ink and marker.
_LOOKS: dict[CallState, tuple[str, str, str, str]] = {
    "finished": ("finished", "#e3eef6", "#333333", "."),
    "waiting": ("waiting", "#f7dfa6", "#222222", "s"),
    "different": ("DIFFERENT", PURPLE, "black", "D"),
    "late": ("LATE", PURPLE, "black", "D"),
    "absent": ("NEVER ISSUED", RED, "white", "X"),
    "unknown": ("no evidence", "white", GREY, "x"),
}
_MOST_ROWS = 12  # with more ranks than this, those that are alike share a row
_MAP_INCHES = 1.7
_MOST_ENLARGED = 16
_MOST_WAITS_DRAWN = 7


def _rows(finding: Finding, hang: Hang) -> list[AlikeRanks]:
    if sum(len(row.ranks) for row in hang.rows) <= _MOST_ROWS:
        rows = [AlikeRanks([rank], row.states, row.calls) for row in hang.rows for rank in row.ranks]
    else:
        at_fault = set(finding.ranks)
        rows = sorted(hang.rows, key=lambda row: (at_fault.isdisjoint(row.ranks), -len(row.ranks)))[:_MOST_ROWS]
    return sorted(rows, key=lambda row: row.ranks[0])


def _row_label(row: AlikeRanks) -> str:
    return ranks_text(row.ranks, 3) + (f"\n({len(row.ranks):,} ranks)" if len(row.ranks) > 2 else "")


def _draw_grid(axes: "Axes", finding: Finding, hang: Hang, rows: list[AlikeRanks]) -> None:
    from matplotlib.patches import Rectangle

    # The column in question is wider, to hold the whole call.
    widths = [2.6 if seq == hang.seq else 1.0 for seq in hang.seqs]
    lefts = [sum(widths[:at]) for at in range(len(widths))]
    for y, row in enumerate(rows):
        for seq, left, width, state, call in zip(hang.seqs, lefts, widths, row.states, row.calls, strict=False):
            word, fill, ink, _ = _LOOKS[state]
            if seq == hang.seq:
                text = f"{word}\n{call[:46]}".strip()
            elif state == "waiting" and (seq or 0) > (hang.seq or 0):
                text, fill = f"queued\n{call.partition(' ')[0][:14]}".strip(), "#fcf1d6"
            elif state == "absent":
                text, fill, ink = "not issued", "#f6d9c4", "#333333"
            else:
                text = f"{word}\n{call.partition(' ')[0][:14]}".strip()
            edge = "#bbbbbb" if state == "unknown" else "none"
            axes.add_patch(Rectangle((left + 0.03, y - 0.45), width - 0.06, 0.9, facecolor=fill, edgecolor=edge))
            weight = "bold" if word.isupper() and seq == hang.seq else "normal"
            axes.text(left + width / 2, y, printable(text), ha="center", va="center", size=8, color=ink, weight=weight)
    centres = [left + width / 2 for left, width in zip(lefts, widths, strict=True)]
    axes.set_xticks(centres, ["the last call" if seq is None else f"#{seq}" for seq in hang.seqs])
    axes.set_yticks(range(len(rows)), [_row_label(row) for row in rows])
    for label, row in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if set(row.ranks) <= set(finding.ranks) else "normal")
    axes.set(xlim=(0, max(sum(widths), 4.6)), ylim=(len(rows) - 0.5, -0.5))
    if hang.seq is not None:
        axes.set_xlabel(printable(f"Sequence number{f' in group {hang.group[:60]}' if hang.group else ''}"))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_map(axes: "Axes", hang: Hang) -> None:
    """Every rank's state at the call in question, so that a whole node or a regular pattern shows."""
    column = hang.seqs.index(hang.seq)
    count = max(row.ranks[-1] for row in hang.rows) + 1
    across = min(count, 8 * 2 ** max(1, math.ceil(math.log2(math.sqrt(count * 12) / 8))))
    down = math.ceil(count / across)
    size = min(9.0, 400 / across, 62 / down)
    for state, (word, fill, _, marker) in _LOOKS.items():
        ranks = [rank for row in hang.rows if row.states[column] == state for rank in row.ranks]
        if ranks:
            odd = word.isupper() or len(ranks) <= _MOST_ENLARGED  # a silent suspect must show among thousands
            axes.scatter(
                [rank % across for rank in ranks],
                [rank // across for rank in ranks],
                s=(max(size, 8) if len(ranks) <= _MOST_ENLARGED else size) ** 2,
                color={"unknown": "black" if odd else GREY, "finished": SKY, "waiting": ORANGE}.get(state, fill),
                marker=marker,
                linewidths=(state == "unknown") * (2 if odd else 0.5),
                label=f"{word.lower()} ({len(ranks):,})",
                zorder=2 + odd,
                clip_on=False,
            )
    starts = range(0, down, math.ceil(down / 4))
    axes.set_yticks(starts, [f"from rank {row * across:,}" for row in starts])
    offsets = range(0, across, max(8, across // 8))
    axes.set_xticks(offsets, [f"+{offset}" for offset in offsets])
    axes.set(xlim=(-1, across), ylim=(down - 0.4, -0.6))
    axes.set_title("Every rank, at that call", loc="left", size=9)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=4, fontsize=8, borderpad=0, handletextpad=0.1)
    axes.spines[:].set_visible(False)


def call_grid(finding: Finding, hang: Hang) -> list[Block]:
    total = sum(len(row.ranks) for row in hang.rows)
    if total < 2 or hang.seq not in hang.seqs:
        return []
    rows = _rows(finding, hang)
    mapped, inches = total > _MOST_ROWS, 0.42 * len(rows) + 0.1

    def draw(figure: "Figure") -> None:
        axes = figure.subplots(1 + mapped, squeeze=False, height_ratios=[inches, _MAP_INCHES - 0.7][: 1 + mapped])
        _draw_grid(axes[0, 0], finding, hang, rows)
        if mapped:
            _draw_map(axes[1, 0], hang)

    caption = "In a healthy job every rank makes the same call in each column, and finishes it."
    if hidden := total - sum(len(row.ranks) for row in rows):
        caption += f" The rows leave out {hidden:,} ranks with other histories."
    return [Picture(finding.summary, draw, caption, inches + 1.1 + _MAP_INCHES * mapped)]


def _chain(waits: list[Wait]) -> list[Wait]:
    """From the root outwards: each wait is for ranks that are held in one before it."""
    chain, rest = waits[:1], waits[1:]
    while rest and len(chain) < _MOST_WAITS_DRAWN:
        held = {rank for wait in chain for rank in wait.ranks}
        chain.append(rest.pop(next((at for at, wait in enumerate(rest) if not held.isdisjoint(wait.awaited)), 0)))
    return chain


def _title(finding: Finding, hang: Hang) -> str:
    if hang.verdict == "deadlock":
        return "The waits form a cycle, so none of them can end"
    if finding.ranks and hang.verdict == "alone":
        return f"{ranks_text(finding.ranks).capitalize()} waited for ranks that never made the call"
    if finding.ranks and finding.ranks == finding.missing:
        return f"The waiting leads to {ranks_text(finding.ranks)}"
    return f"The waiting begins at {hang.waits[0].call}"


def waits(finding: Finding, hang: Hang) -> list[Block]:
    if not any(wait.awaited for wait in hang.waits):
        return []
    chain, at_fault = _chain(hang.waits)[::-1], set(finding.ranks)

    mark = " (suspect)" if set(hang.silent) & at_fault else " (at fault)"

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        axes.set(xlim=(0, 1), ylim=(len(chain) - 0.5, -0.6))
        axes.set_axis_off()
        for y, wait in enumerate(chain):
            for x, align, ranks in ((0.27, "right", wait.ranks), (0.73, "left", wait.awaited)):
                blamed = bool(ranks) and at_fault.issuperset(ranks)
                text = ranks_text(ranks, 3) + mark * blamed if ranks else "no rank known to be absent"
                box = {"boxstyle": "round,pad=0.45", "facecolor": RED if blamed else "#eeeeee", "edgecolor": "none"}
                ink, weight = ("white", "bold") if blamed else ("#222222", "normal")
                axes.text(x, y, text, ha=align, va="center", size=9, color=ink, weight=weight, bbox=box)
            axes.annotate("", (0.71, y), (0.29, y), arrowprops={"arrowstyle": "-|>", "color": GREY})
            axes.text(0.5, y - 0.08, printable(f"waited in {wait.call[:48]} for"), ha="center", va="bottom", size=9)

    caption = "A healthy job has no such wait."
    if len(chain) > 1 and hang.verdict != "deadlock":
        caption = f"The last row is the root, and the others queue behind it. {caption}"
    blocks: list[Block] = [Picture(_title(finding, hang), draw, caption, 0.7 + 0.55 * len(chain))]
    if len(hang.waits) > len(chain):
        rows = [(ranks_text(wait.ranks), wait.call, ranks_text(wait.awaited)) for wait in hang.waits]
        blocks.append(Details(f"{len(rows)} groups that wait", [Table(["Ranks", "Waited in", "For"], rows)]))
    return blocks
