"""Preflight's pictures, which must read at 4 nodes and at 512: nodes by checks, and the links."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from faultbook.classes import all_classes
from faultbook.cluster.hostlists import hosts_text
from faultbook.records.checks import Check, Status
from faultbook.units import rate_text
from faultbook.views.blocks import Block, Details, Picture, Table, printable
from faultbook.views.figures import BLUE, GREEN, GREY, ORANGE, RED, label_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Grid = dict[str, dict[str, Status]]
_MOST_ROWS, _MOST_CELLS, _MOST_LABELS = 20, 8, 6
_MARKS: dict[Status, tuple[str, str, int]] = {
    "fail": (RED, "X", 90),
    "warn": (ORANGE, "^", 70),
    "not_measured": (GREY, "_", 30),
    "pass": (GREEN, ".", 40),
}


def columns(grid: Grid) -> list[str]:
    names = dict.fromkeys(name for row in grid.values() for name in row)
    order = ("cluster", *(each.check_prefix.rstrip(".") for each in all_classes().values()))
    return sorted(names, key=lambda name: (*order, name.split(".")[0]).index(name.split(".")[0]))


def nodes_by_checks(grid: Grid) -> Picture:
    """Nodes with the same results share a row, so one odd node among 512 is as large as the rest together."""
    alike = defaultdict(list)
    for host, row in grid.items():
        alike[frozenset(row.items())].append(host)

    def badness(hosts: list[str]) -> tuple[int, ...]:
        statuses = list(grid[hosts[0]].values())
        return -statuses.count("fail"), -statuses.count("warn"), len(hosts)

    groups, names = sorted(alike.values(), key=badness), columns(grid)
    shown = groups if len(groups) <= _MOST_ROWS else [*groups[: _MOST_ROWS - 1], max(groups[_MOST_ROWS - 1 :], key=len)]

    def draw(figure: "Figure") -> None:
        axes = figure.subplots()
        for status, (colour, marker, size) in _MARKS.items():
            cells = [(x, y) for y, g in enumerate(shown) for x, n in enumerate(names) if grid[g[0]].get(n) == status]
            if cells:
                label = status.replace("_", " ")
                xs, ys = zip(*cells, strict=True)
                axes.scatter(xs, ys, color=colour, marker=marker, s=size, label=label)
        axes.set_xticks(range(len(names)), map(printable, names), rotation=90, fontsize=8)
        axes.set_yticks(range(len(shown)), [_row_label(hosts) for hosts in shown], fontsize=9)
        axes.set(xlim=(-0.8, len(names) - 0.2), ylim=(len(shown) - 0.4, -0.6))
        axes.grid(True, color="#f0f0f0")
        figure.legend(loc="outside lower center", ncols=4, fontsize=9)

    failed = [host for host, row in grid.items() if "fail" in row.values()]
    title = f"A check fails on {len(failed):,} of {len(grid):,} nodes: {hosts_text(failed)}"
    caption = "Nodes with the same results share a row. Healthy is one row of dots; a gap is a check that never ran."
    if hidden := len(grid) - sum(map(len, shown)):
        caption += f" {hidden:,} nodes with other results are not drawn."
    title = title if failed else f"None of {len(grid):,} nodes fails a check"
    return Picture(title, draw, caption, height=2.3 + 0.25 * len(shown))


def _short_name(host: str) -> str:
    """Long names differ in their first part, as in `ip-10-0-3-17.us-west-2.compute.internal`, or at its end."""
    name = printable(host if len(host) <= 26 else host.partition(".")[0])
    return name if len(name) <= 26 else f"{name[:9]}...{name[-14:]}"


def _row_label(hosts: list[str]) -> str:
    first = _short_name(hosts[0])
    if len(listed := ", ".join(map(_short_name, hosts))) <= 26:
        return listed
    return first if len(hosts) == 1 else f"{first} and {len(hosts) - 1:,} more"


def _draw_matrix(axes: "Axes", rows: list[dict[str, Any]], hosts: list[str]) -> None:
    at, few = {host: index for index, host in enumerate(hosts)}, len(hosts) <= _MOST_CELLS
    for slow, colour, marker, label in ((False, BLUE, "s", "usual"), (True, RED, "X", "slow or broken")):
        chosen = [row for row in rows if row["slow"] == slow]
        places = [at[row["to"]] for row in chosen], [at[row["from"]] for row in chosen]
        if not few:
            axes.scatter(*places, color=colour, marker=marker, s=45 if slow else max(2, 600 / len(hosts)), label=label)
            continue
        for row, x, y in zip(chosen, *places, strict=True):
            axes.fill_between(
                [x - 0.47, x + 0.47], y - 0.47, y + 0.47, color=colour, alpha=0.35 if slow else 0.15, lw=0
            )
            rate = rate_text(row["bytes_per_s"])
            words = rate.replace(" ", "\n") + " !" * slow if len(hosts) > 4 else rate + "\nslow" * slow
            words = words if row["bytes_per_s"] else "broken"
            axes.text(x, y, words, ha="center", va="center", fontsize=8, fontweight="bold" if slow else "normal")
    ticks = range(0, len(hosts), -(-len(hosts) // _MOST_CELLS))
    labels = [_row_label([hosts[tick]]) for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=30, ha="right", fontsize=8)
    axes.set_yticks(ticks, labels, fontsize=8)
    edge = 0.5 + len(hosts) // 40
    axes.set(xlim=(-edge, len(hosts) - 1 + edge), ylim=(len(hosts) - 1 + edge, -edge), xlabel="To", ylabel="From")
    if not few:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8, borderaxespad=0)


def _draw_nodes(axes: "Axes", rows: list[dict[str, Any]], hosts: list[str], check: Check) -> None:
    at = {host: index for index, host in enumerate(hosts)}
    lowest: dict[str, float] = {}
    for end, colour, marker, label in (("from", BLUE, "^", "sending"), ("to", ORANGE, "v", "receiving")):
        best: dict[str, float] = defaultdict(float)
        for row in rows:
            best[row[end]] = max(best[row[end]], row["bytes_per_s"])
        size = 40 if len(hosts) <= 64 else 12
        axes.scatter([at[host] for host in best], list(best.values()), color=colour, marker=marker, s=size, label=label)
        lowest |= {host: rate for host, rate in best.items() if rate <= lowest.get(host, rate)}
    for host in check.measured["hosts"][:_MOST_LABELS]:
        side = "right" if at[host] > len(hosts) / 2 else "left"
        place, offset = (at[host], lowest[host]), (-7 if side == "right" else 7, 3)
        axes.annotate(_row_label([host]), place, offset, textcoords="offset points", ha=side, color=RED, fontsize=9)
    axes.set(xlabel="Nodes, in the order of their names", ylabel="Each node's best link", xticks=[])
    axes.set_ylim(0, 1.1 * max(1, *(row["bytes_per_s"] for row in rows)))
    label_ticks(axes.yaxis, rate_text)
    axes.grid(True, axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8, borderaxespad=0)


def _link_table(rows: list[dict[str, Any]], hosts: list[str]) -> list[Block]:
    """The matrix in words, which is all that a terminal gets."""
    words = {(row["from"], row["to"]): rate_text(row["bytes_per_s"]) + " slow" * row["slow"] for row in rows}
    if len(hosts) <= 6:
        cells = [[source, *(words.get((source, target), "-") for target in hosts)] for source in hosts]
        return [Details("Links, from each row to each column", [Table(["", *hosts], cells)], in_text=True)]
    slowest = sorted(rows, key=lambda row: row["bytes_per_s"])[:10]
    table = Table(["from", "to", "rate"], [(r["from"], r["to"], words[r["from"], r["to"]]) for r in slowest])
    return [Details(f"The slowest of {len(rows):,} links", [table], in_text=True)]


def links(checks: Sequence[Check], hosts: list[str]) -> list[Block]:
    check = next((check for check in checks if check.id == "collective.links" and "links" in check.measured), None)
    if check is None:
        return []
    rows = check.measured["links"]

    def draw(figure: "Figure") -> None:
        matrix, nodes = figure.subplots(1, 2, width_ratios=(3, 2) if len(hosts) <= _MOST_CELLS else (1, 1))
        _draw_matrix(matrix, rows, hosts)
        _draw_nodes(nodes, rows, hosts, check)

    caption = (
        "Healthy is one level for every node. A slow node makes a slow row or column, and stands alone on the right."
        " Each node meets only a few others, so a large matrix is mostly empty."
    )
    return [Picture(check.summary, draw, caption, height=4.2), *_link_table(rows, hosts)]
