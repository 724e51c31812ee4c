"""A grid of labelled cells, each with a status that shows in a sign as well as a colour."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from faultbook.views.blocks import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Cell = tuple[str, str]  # a check's status, or "" for a blank; the label
_LOOKS = {
    "pass": ("#d5eee4", "black", ""),
    "warn": ("#f9d58b", "black", "! "),
    "fail": ("#b3400a", "white", "✗ "),
    "not_measured": ("#eeeeee", "#555555", "? "),
    "": ("#fafafa", "#555555", ""),
}


def draw_grid(axes: "Axes", rows: Sequence[str], columns: Sequence[str], cells: Sequence[Sequence[Cell]]) -> None:
    from matplotlib.patches import Rectangle

    size = 9 if len(columns) <= 4 else 8 if len(columns) <= 8 else 6
    for y, row in enumerate(cells):
        for x, (status, label) in enumerate(row):
            fill, ink, sign = _LOOKS[status]
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white", linewidth=2))
            axes.text(x, y, sign + printable(label), ha="center", va="center", color=ink, fontsize=size)
    axes.set_xticks(range(len(columns)), map(printable, columns), fontsize=size + 1)
    axes.set_yticks(range(len(rows)), map(printable, rows))
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
