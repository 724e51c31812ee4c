"""List the rules on launches and outcomes that no captured console needs.

    python tools/check_rules.py [--verbose] [FOLDER...]

A rule is an operand of `and` or `or`, an `if`, or a comprehension's filter, unless it only guards against a None. Each
is switched off in turn, in this process only.

A log needs the rule if triage then raises, or if its answer changes: the outcome, the launches, the warnings, or the
first finding's cause, ranks, hosts or fixes. The logs are the consoles of tests/data and those of each FOLDER, in
which a subfolder is one job. --verbose names the log that needs each rule.
"""

import argparse
import ast
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

from faultbook.causes.catalogue import load_catalogue
from faultbook.diagnosis import attempts, buffers, launch_signs, outcome, pipeline, tasks, turns
from faultbook.diagnosis.outcome import aftermath, finishing, severity
from faultbook.errors import FaultbookError
from faultbook.inputs.intake import take_in
from msgspec import structs

CORPORA = [Path(__file__).resolve().parent.parent / "tests/data" / name for name in ("consoles", "gpu_consoles")]
MODULES = (outcome, severity, finishing, aftermath, attempts, buffers, launch_signs, tasks, turns)


class Rule(NamedTuple):
    name: str
    function: Any  # mypy takes a FunctionType in a class for a method
    without: CodeType  # the function's code with the rule switched off


class Log:
    """A job's output, which is read once and diagnosed many times."""

    def __init__(self, path: Path) -> None:
        self.path, self._intake = path, take_in([path], None, load_catalogue(), None)
        self._clues = self._intake.reader.clues.kept
        self.usual = self.answer()

    def answer(self) -> object:
        # A diagnosis writes ranks and attempts into the clues.
        self._intake.reader.clues.kept = [structs.replace(clue, fields=dict(clue.fields)) for clue in self._clues]
        with mock.patch.object(pipeline, "take_in", lambda *_, **__: self._intake):
            found = pipeline.triage(self.path)
        first = [
            (finding.cause, finding.ranks, finding.hosts, finding.attempt, [fix.text for fix in finding.fixes])
            for finding in found.findings[:1]
        ]
        warned = [warning.cause for warning in found.warnings]
        return found.outcome, found.outcome_reason, first, found.facts.get("attempts", 1), warned

    def needs(self, rule: Rule) -> bool:
        usual, rule.function.__code__ = rule.function.__code__, rule.without
        try:
            return self.answer() != self.usual
        except Exception:  # the rule guards against a None or an empty list
            return True
        finally:
            rule.function.__code__ = usual


def switch_off(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each rule of this node, which stays switched off until the next is asked for."""
    if isinstance(node, ast.BoolOp):
        operands = node.values
        for dropped in operands:
            rest = [operand for operand in operands if operand is not dropped]
            node.values = [*rest, rest[-1]]  # a BoolOp needs two
            yield type(node.op).__name__.lower(), dropped
        node.values = operands
    elif isinstance(node, ast.If | ast.IfExp):
        test, node.test = node.test, ast.copy_location(ast.Constant(False), node.test)
        yield "if", test
        node.test = test
    elif isinstance(node, ast.comprehension) and node.ifs:
        filters, node.ifs = node.ifs, []
        yield "only if", filters[0]
        node.ifs = filters


def is_guard(condition: ast.expr, function: ast.FunctionDef) -> bool:
    """It only keeps a None out, as `clue.raised` does before `clue.raised.name`, and `0` does in `clue.rank or 0`."""
    text = ast.unparse(condition)
    reached_into = (node.value for node in ast.walk(function) if isinstance(node, ast.Attribute | ast.Subscript))
    tested = text.removesuffix(" is None").removesuffix(" is not None")
    return text in ("0", "inf") or tested in map(ast.unparse, reached_into)


def guarded_values(function: ast.FunctionDef) -> set[ast.expr]:
    """Tests of a field that the same statement then uses, as of `clue.time` in `max(clue.time ... if clue.time)`."""
    guards: set[ast.expr] = set()
    for statement in ast.walk(function):
        if not isinstance(statement, ast.Assign | ast.Return | ast.If):
            continue
        nodes = list(ast.walk(statement.test if isinstance(statement, ast.If) else statement))
        tests = [test for node in nodes for test in tests_in(node) if isinstance(test, ast.Attribute)]
        used = {ast.unparse(value) for node in nodes for value in values_in(node)}
        guards.update(test for test in tests if ast.unparse(test) in used)
    return guards


def tests_in(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.comprehension):
        return node.ifs
    return node.values if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) else []


def values_in(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(args=values) | ast.Tuple(elts=values):
            return values
        case ast.GeneratorExp(elt=value) | ast.ListComp(elt=value):
            return [value]
    return []


def rules_of(module: ModuleType) -> Iterator[Rule]:
    path = Path(inspect.getfile(module))
    for top in ast.parse(path.read_text()).body:
        owner, members = (getattr(module, top.name), top.body) if isinstance(top, ast.ClassDef) else (module, [top])
        for definition in members:
            if not isinstance(definition, ast.FunctionDef):
                continue
            guards = guarded_values(definition)
            for node in list(ast.walk(definition)):
                for word, condition in switch_off(node):
                    if condition in guards or is_guard(condition, definition):
                        continue
                    compiled = compile(ast.Module([definition], []), path, "exec")
                    code = next(c for c in compiled.co_consts if getattr(c, "co_name", "") == definition.name)
                    name = f"{path.name}:{condition.lineno}: {word} {ast.unparse(condition)}"
                    member = getattr(owner, definition.name)
                    yield Rule(name, member.fget if isinstance(member, property) else member, code)


def logs_in(folder: Path) -> Iterator[Log]:
    for path in sorted(folder.iterdir()):
        try:
            yield Log(path)
        except FaultbookError as error:
            print(f"skipped: {error}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logs = [log for folder in (*CORPORA, *options.folders) for log in logs_in(folder)]
    rules = [rule for module in MODULES for rule in rules_of(module)]
    unneeded = 0
    for rule in rules:
        needing = next((log.path for log in logs if log.needs(rule)), None)
        unneeded += needing is None
        if needing is None or options.verbose:
            print(f"{rule.name}  <- {needing or 'no log'}")
    print(f"{len(logs)} logs need {len(rules) - unneeded} of {len(rules)} rules")


if __name__ == "__main__":
    main()
