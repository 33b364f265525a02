"""Whether a reading of the clock, the process id or the system's entropy serves as a seed, and as nothing else.

A pin replaces such readings in a real job, so in doubt the answer is no.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator

from .flow import Flow, Place
from .source import Statement, called, last_name

_SEED_NAME = re.compile(r"(^|[_-])(seeds?|random_state)$", re.IGNORECASE)
_SEEDING_CALL = re.compile(
    r"^_?((set|fix|init|manual|re)_?(\w+_)?)?seeds?(_all|_everything)?$"
    r"|^(default_rng|RandomState|Random|SeedSequence|PCG64\w*|MT19937|Philox|SFC64|PRNGKey)$"
)
_DECLARING = ("add_argument", "option", "get", "getenv", "setdefault")
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_READINGS = {*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), "now", "utcnow", "getpid", "getppid"}
_READINGS |= {"urandom", "uuid4", "randbits", "token_bytes", "SystemRandom"}
_CONVERSIONS = ("int", "float", "round", "abs", "hash", "str", "from_bytes", "timestamp", "strftime", "randint")
_DEPTH = 3


def feeds_a_seed(flow: Flow, place: Place) -> bool:
    statement = flow.at(place)
    return statement is not None and _only_seeds(flow, statement, lambda node: called(node) in _READINGS, _DEPTH)


def _only_seeds(flow: Flow, statement: Statement, is_value: Callable[[ast.AST], bool], depth: int) -> bool:
    """Whether each use of the value here is in a seed, or in a number that is itself used for nothing else."""
    uses = {node for node in statement.nodes() if is_value(node)}
    left = uses - {node for seed in _seeds_in(statement) for node in ast.walk(seed)}
    if not left:
        return bool(uses)
    targets = [part for part in statement.expressions if isinstance(getattr(part, "ctx", None), ast.Store)]
    values = [part for part in statement.expressions if part not in targets]
    if statement.is_head or not left <= {node for value in values for node in _arithmetic(value)}:
        return False
    if targets and all(_SEED_NAME.search(_label(target)) for target in targets):
        return True
    if not depth or not all(isinstance(target, ast.Name | ast.Attribute) for target in targets):
        return False
    words = {word for _, word in statement.writes}

    def is_result(node: ast.AST) -> bool:
        return last_name(node) in words and isinstance(getattr(node, "ctx", None), ast.Load)

    readers = [reader for reader in flow.readers_of(statement) if not _is_print(reader)]
    return bool(readers) and all(_only_seeds(flow, reader, is_result, depth - 1) for reader in readers)


def _arithmetic(node: ast.AST) -> Iterator[ast.AST]:
    """The node, and the parts from which it is computed as one plain number."""
    yield node
    is_plain_call = isinstance(node, ast.Call) and (called(node) in _CONVERSIONS or not node.args)
    if is_plain_call or isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.IfExp | ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from _arithmetic(child)


def _label(target: ast.AST) -> str:
    return str(getattr(target.slice, "value", "")) if isinstance(target, ast.Subscript) else last_name(target)


def _is_print(statement: Statement) -> bool:
    return [called(part) for part in statement.expressions] in (["print"], ["info"], ["debug"])


def _seeds_in(statement: Statement) -> Iterator[ast.AST]:
    """The arguments of calls that seed, those given as a seed by keyword, and the default of an option for one."""
    for name, call in statement.calls():
        options = [str(a.value) for a in call.args[:2] if isinstance(a, ast.Constant) and name in _DECLARING]
        if _SEEDING_CALL.search(name) or any(map(_SEED_NAME.search, options)):
            yield from (*call.args, *call.keywords)
        yield from (keyword for keyword in call.keywords if _SEED_NAME.search(keyword.arg or ""))
