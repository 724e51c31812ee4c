"""A preflight: the verdict, what is wrong and where, nodes by checks, the links, and the fixes."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from faultbook.classes.collectives.plots import from_probe as sweep_pictures
from faultbook.cluster.hostlists import hosts_text
from faultbook.cluster.nodes import NODE
from faultbook.records.checks import ALL_NODES, WORST_FIRST, Check, Checks, Status
from faultbook.units import counted, moment, natural
from faultbook.views import checks as checks_view
from faultbook.views import cluster_pictures
from faultbook.views.blocks import Badge, Banner, Block, Details, Heading, Table, Text
from faultbook.views.checks import badge

MOST_ROWS = 16  # nodes in a table; more become a picture


def _grouped(checks: Sequence[Check], *statuses: Status) -> list[list[Check]]:
    """Checks with one id and status, worst first, and then those that single out the fewest nodes."""
    groups = defaultdict(list)
    for check in checks:
        if check.status in statuses:
            groups[check.status, check.id].append(check)
    return sorted(groups.values(), key=lambda group: (WORST_FIRST.index(group[0].status), len(group)))


def _where(group: list[Check], hosts: list[str]) -> str:
    named = {host for check in group for host in check.hosts_at_fault}
    return "" if not named else "every node" if len(named) == len(hosts) > 1 else hosts_text(named)


def _saying(group: list[Check], hosts: list[str]) -> str:
    """The first check's summary, with whom it is about unless it says so itself."""
    first, where = group[0], _where(group, hosts)
    if len(hosts) == 1 or first.is_joint or (first.id == NODE and len(group) == 1):
        return first.summary
    alike = first.id == NODE or all(check.summary == first.summary for check in group)
    return f"On {where}{'' if alike else f', such as {first.host}'}: {first.summary}"


def _rows(groups: list[list[Check]], hosts: list[str]) -> Table:
    return Table([], [(badge(group[0].status), f"`{group[0].id}`", _saying(group, hosts)) for group in groups])


def _banner(result: Checks, hosts: list[str], problems: list[list[Check]]) -> Banner:
    nodes = hosts[0] if len(hosts) == 1 else f"{len(hosts):,} nodes"
    if problems and problems[0][0].status == "fail":
        failed = {host for check in result.checks if check.status == "fail" for host in check.hosts_at_fault}
        some = 0 < len(failed) < len(hosts)
        title = f"Preflight failed on {hosts_text(failed)}, out of {nodes}" if some else f"Preflight failed on {nodes}"
        return Banner("bad", "fail", title, _saying(problems[0], hosts))
    if unmet := result.objections(result.options.get("require") or ()):
        return Banner("bad", "not measured", f"Preflight on {nodes} did not measure what is required", unmet[0])
    probed = [check for check in result.checks if check.id != NODE and not check.is_joint]
    if all(check.status == "not_measured" for check in probed):
        return Banner("neutral", "not measured", "Preflight measured nothing", probed[0].summary if probed else "")
    passed = sum(check.status == "pass" for check in result.checks)
    tally = f"{passed:,} of {len(result.checks):,} checks passed"
    if problems:
        warnings = counted(len(problems), "warning")
        return Banner("warn", "warn", f"No check failed on {nodes}, with {warnings}", f"{tally}.")
    rest = "; the others were not measured" * (passed < len(result.checks))
    return Banner("good", "pass", f"No check failed on {nodes}", f"{tally}{rest}.")


def _grid(checks: Sequence[Check], hosts: list[str]) -> cluster_pictures.Grid:
    """Each node's worst status for each check. A check of all nodes is marked on those that it blames."""
    grid: cluster_pictures.Grid = {host: {} for host in hosts}
    present = [check.host for check in checks if check.id == NODE and check.measured.get("state") == "finished"]
    telling = {check.id for check in checks if not (check.optional and check.status == "not_measured")}
    for check in sorted((c for c in checks if c.id in telling), key=lambda check: -WORST_FIRST.index(check.status)):
        blamed = check.hosts_at_fault
        if check.is_joint:
            for host in present:
                grid[host].setdefault(check.id, "pass" if blamed else check.status)
        for host in blamed:
            grid.setdefault(host, {})[check.id] = check.status
    return grid


def _class_table(grid: cluster_pictures.Grid) -> Table:
    def worst(statuses: dict[str, Status], prefix: str) -> Badge | str:
        found = {status for name, status in statuses.items() if name.startswith(prefix + ".")}
        return next((badge(status) for status in WORST_FIRST if status in found), "-")

    prefixes = list(dict.fromkeys(name.split(".")[0] for name in cluster_pictures.columns(grid)))
    return Table(["node", *prefixes], [[host, *(worst(row, p) for p in prefixes)] for host, row in grid.items()])


def _outliers(checks: Sequence[Check]) -> list[Block]:
    rows = [
        (row["what"], hosts_text(row["hosts"]), row["value"], row["usual"])
        for check in checks
        for row in check.measured.get("differences", ())
    ]
    if not rows:
        return []
    more = [Text(f"And {len(rows) - 20:,} more, which the JSON lists.", muted=True)] if len(rows) > 20 else []
    return [Heading("Outliers"), Table(["what", "where", "there", "elsewhere"], rows[:20]), *more]


def _fixes(checks: Sequence[Check]) -> list[Block]:
    fixes = [fix for group in _grouped(checks, "fail", "warn") for fix in group[0].fixes]
    fixes += [fix for group in _grouped(checks, "not_measured") if not group[0].optional for fix in group[0].fixes]
    return [Heading("Fix"), checks_view.fix_list(fixes)] if fixes else []


def _not_measured(checks: Sequence[Check], hosts: list[str]) -> list[Block]:
    by_reason, counts = defaultdict(list), Counter(check.id for check in checks)
    for group in _grouped(checks, "not_measured"):
        everywhere = len(group) == counts[group[0].id]
        by_reason[group[0].summary if everywhere else _saying(group, hosts)].append(group[0].id)
    rows = [
        (f"`{names[0]}`" + (f" and {len(names) - 1} more" if names[1:] else ""), reason)
        for reason, names in by_reason.items()
    ]
    return [Details(f"Not measured: {sum(map(len, by_reason.values()))} checks", [Table([], rows)], True)] * bool(rows)


def _each_node(checks: Sequence[Check], grid: cluster_pictures.Grid) -> list[Block]:
    shown = sorted(grid, key=lambda host: min(map(WORST_FIRST.index, grid[host].values()), default=0))[:MOST_ROWS]
    tables = [(host, checks_view.table([check for check in checks if check.host == host])) for host in shown]
    folded: list[Block] = [Details(host, [table]) for host, table in tables if table.rows]
    which = "each node" if len(grid) <= MOST_ROWS else f"the {MOST_ROWS} worst nodes"
    return [Details(f"Every check of {which}", folded)]


def blocks(result: Checks) -> list[Block]:
    checks = result.checks
    hosts = sorted({check.host for check in checks} - {ALL_NODES}, key=natural)
    problems = _grouped(checks, "fail", "warn")
    parts: list[Block] = [_banner(result, hosts, problems)]
    if len(hosts) <= 1:
        measured = [check for check in checks if check.status != "not_measured"]
        parts.append(checks_view.table(sorted(measured, key=lambda check: WORST_FIRST.index(check.status))))
        parts += [*_fixes(checks), *_not_measured(checks, hosts), *sweep_pictures(checks, None)]
    else:
        together = [check for check in checks if check.is_joint]
        grid = _grid(checks, hosts)
        parts += [_rows([*problems, *_grouped(together, "pass")], hosts), *_fixes(checks)]
        parts += [Heading("Nodes by checks"), _class_table(grid)] if len(hosts) <= MOST_ROWS else []
        parts += [cluster_pictures.nodes_by_checks(grid), *cluster_pictures.links(checks, hosts), *_outliers(checks)]
        parts += [*sweep_pictures(together, None), *_not_measured(checks, hosts), *_each_node(checks, grid)]
    return [*parts, Text(f"Measured at {moment(result.created)}.", muted=True)]
