"""Takes the user's source apart into statements, each with the names that it reads and writes."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

MAX_SOURCE_CHARACTERS = 1 << 20
Name = tuple[object, str]  # its scope, or None for attributes, functions and globals
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MUTATING = re.compile(r"shuffle|^heap|^insort|^setattr$|[a-z]_$")
_UNINFORMATIVE = frozenset({"self", "cls", "super"})


@dataclass(eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    file: str
    first: int
    last: int
    expressions: list[ast.AST]
    guard: Statement | None  # the loop or condition that it stands in
    scope: object
    reads: set[Name] = field(default_factory=set)
    writes: set[Name] = field(default_factory=set)
    is_head: bool = False
    returns: bool = False
    steers: bool = False

    def nodes(self) -> Iterator[ast.AST]:
        return (node for expression in self.expressions for node in ast.walk(expression))

    def calls(self) -> Iterator[tuple[str, ast.Call]]:
        return ((last_name(node.func), node) for node in self.nodes() if isinstance(node, ast.Call))


class Source:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self.statements: list[Statement] = []
        self._functions: dict[str, list[_Function]] = defaultdict(list)
        self._locals: dict[object, set[str]] = {None: set()}
        self._modules: set[str] = set()
        for file, text in sources.items():
            try:
                tree = ast.parse(text if len(text) <= MAX_SOURCE_CHARACTERS else "")
                imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
                self._modules |= {(a.asname or a.name).partition(".")[0] for node in imports for a in node.names}
                self._add_block(file, tree.body, None, None, ())
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue

    def _add_block(
        self, file: str, block: Iterable[ast.AST], guard: Statement | None, scope: object, results: tuple[str, ...]
    ) -> None:
        """`results` are the names under which the enclosing function's result is read."""
        for node in block:
            if isinstance(node, ast.ClassDef):
                for member in node.body:
                    if isinstance(member, _Function):
                        self._add_function(file, member, node.name)
                    else:
                        self._add_block(file, [member], guard, scope, results)
            elif isinstance(node, _Function):
                self._add_function(file, node, None)
            else:
                self._add_statement(file, node, guard, scope, results)

    def _add_function(self, file: str, node: _Function, owner: str | None) -> None:
        is_implicit = owner is not None and (node.name.startswith("__") or node.name == "forward")
        name = owner if owner is not None and is_implicit else node.name
        self._functions[name].append(node)
        stored = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        shared = {word for n in ast.walk(node) if isinstance(n, ast.Global | ast.Nonlocal) for word in n.names}
        self._locals[node] = (stored | set(_parameters(node))) - shared
        positional = [*node.args.posonlyargs, *node.args.args]
        defaults = zip(positional[::-1], node.args.defaults[::-1], strict=False)
        for parameter, default in (*defaults, *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)):
            if default is not None:
                statement = Statement(file, default.lineno, default.end_lineno or 0, [default], None, None)
                statement.reads, statement.writes = self.read_by([default], None), {(node, parameter.arg)}
                self.statements.append(statement)
        self._add_block(file, node.body, None, node, (name,))

    def _add_statement(
        self, file: str, node: ast.AST, guard: Statement | None, scope: object, results: tuple[str, ...]
    ) -> None:
        children = list(ast.iter_child_nodes(node))
        inner = [child for child in children if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case)]
        own = [part for child in children if child not in inner for part in _expressions(child)]
        statement = guard
        if own:
            first = min(getattr(node, "lineno", own[0].lineno), *(part.lineno for part in own))
            statement = Statement(file, first, max(part.end_lineno or 0 for part in own), [*own], guard, scope)
            statement.reads = self.read_by(own, scope)
            statement.writes = self._written_by(statement, node)
            if isinstance(node, ast.Return) or any(isinstance(n, ast.Yield | ast.YieldFrom) for n in statement.nodes()):
                statement.returns = True
                statement.writes |= {(None, name) for name in results}
            statement.is_head = bool(inner)
            leaves = any(isinstance(child, ast.Break | ast.Return | ast.Raise) for child in inner)
            statement.steers = leaves or isinstance(node, ast.While)
            self.statements.append(statement)
        self._add_block(file, inner, statement, scope, results)

    def _name(self, word: str, scope: object) -> Name:
        return (scope if word in self._locals[scope] else None), word

    def read_by(self, expressions: Iterable[ast.AST], scope: object) -> set[Name]:
        names = set()
        for node in (node for expression in expressions for node in ast.walk(expression)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                if node.id not in _UNINFORMATIVE and node.id not in self._modules:
                    names.add(self._name(node.id, scope))
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                names.add((None, node.attr))
        return names

    def _written_by(self, statement: Statement, node: ast.AST) -> set[Name]:
        bound_inside = {
            id(n) for c in statement.nodes() if isinstance(c, ast.comprehension) for n in ast.walk(c.target)
        }
        stores = (n for n in statement.nodes() if isinstance(getattr(n, "ctx", None), ast.Store))
        targets = [target for target in stores if id(target) not in bound_inside]
        if isinstance(node, ast.Expr):
            for name, call in statement.calls():
                if _MUTATING.search(name):
                    targets += call.args[:1]
                if isinstance(call.func, ast.Attribute):
                    targets.append(call.func.value)
        names: set[Name] = set()
        for target in targets:
            is_part = not isinstance(target, ast.Name)
            while isinstance(target, ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name) and target.id not in self._modules:
                changed = self._name(target.id, statement.scope)
                names.add(changed)
                if is_part and statement.guard and changed in statement.guard.writes:  # as in a loop over param_groups
                    names |= statement.guard.reads
            elif isinstance(target, ast.Attribute) and getattr(target.value, "id", None) not in self._modules:
                names.add((None, target.attr))
        return names

    def passings(self, statement: Statement) -> Iterator[Statement]:
        """A call of one of the user's functions assigns each argument to its parameter."""
        for name, call in statement.calls():
            if name in ("submit", "map", "partial") and call.args:  # these call their first argument with the rest
                name, call = last_name(call.args[0]), ast.Call(call.args[0], call.args[1:], call.keywords)
            for function in self._functions.get(name, ()):
                parameters = [word for word in _parameters(function) if word not in _UNINFORMATIVE]
                keywords = ((keyword.arg or "", keyword.value) for keyword in call.keywords)
                for parameter, value in (*zip(parameters, call.args, strict=False), *keywords):
                    place = statement.file, value.lineno, value.end_lineno or 0
                    reads = self.read_by([value], statement.scope)
                    yield Statement(*place, [value], statement.guard, statement.scope, reads, {(function, parameter)})


def _expressions(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.expr):
        return [node]
    return [part for child in ast.iter_child_nodes(node) for part in _expressions(child)]


def _parameters(function: _Function) -> list[str]:
    return [argument.arg for argument in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)]


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def called(node: ast.AST) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""
