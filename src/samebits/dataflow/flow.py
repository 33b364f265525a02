"""Which statements of the user's source can feed which, judged by names alone.

It is a guess, used to choose what to try first and which line to show. It never decides a cause.
"""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Mapping

from .source import Name, Source, Statement, called

Place = tuple[str, int]

_IGNORING_ORDER = frozenset({"sorted", "set", "frozenset", "len", "any", "all"})


class Flow:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._source = source = Source(sources)
        self._statements = source.statements
        self._writers: dict[Name, list[Statement]] = defaultdict(list)
        self._readers: dict[Name, list[Statement]] = defaultdict(list)
        self._by_line: dict[Place, Statement] = {}
        for statement in self._statements:
            self._by_line |= {(statement.file, n): statement for n in range(statement.first, statement.last + 1)}
        self._passed = {passing for statement in self._statements for passing in source.passings(statement)}
        for statement in (*self._statements, *self._passed):
            for name in statement.writes:
                self._writers[name].append(statement)
            for name in statement.reads:
                self._readers[name].append(statement)

    def at(self, place: Place) -> Statement | None:
        return self._by_line.get(place)

    def distances(self, ends: Mapping[Place, int]) -> dict[Place, int]:
        """For each line that can feed one of `ends`, through how many statements, on top of that end's own figure."""
        found: dict[Statement, int] = {}
        waiting = deque((end, start) for place, start in ends.items() if (end := self.at(place)))
        while waiting:
            statement, distance = waiting.popleft()
            if distance < found.get(statement, distance + 1):
                found[statement] = distance
                feeders = [writer for name in statement.reads for writer in self._writers[name]]
                waiting.extend((feeder, distance + 1) for feeder in (*feeders, statement.guard) if feeder)
        lines: dict[Place, int] = {}
        for statement, distance in sorted(found.items(), key=lambda entry: -entry[1]):
            lines |= {(statement.file, number): distance for number in range(statement.first, statement.last + 1)}
        return lines

    def training(self) -> list[Place]:
        """The lines that run a backward pass, or decide whether a loop goes on."""
        return [(s.file, s.first) for s in self._statements if s.steers or "backward" in dict(s.calls())]

    def readers_of(self, statement: Statement) -> list[Statement]:
        """The statements in the source that read what this one writes."""
        readers = (reader for name in statement.writes for reader in self._readers[name])
        return [r for r in dict.fromkeys(readers) if r is not statement and r not in self._passed]

    def feeds_result(self, place: Place) -> bool:
        """Whether this line can feed what its function returns or yields."""
        start = self.at(place)
        reached, waiting = set(), [start] if start else []
        while waiting:
            statement = waiting.pop()
            if statement.returns:
                return True
            reached.add(statement)
            waiting += [r for r in self.readers_of(statement) if r.scope is statement.scope and r not in reached]
        return False

    def ignores_order(self, place: Place, span: tuple[int, int, int, int] | None) -> bool:
        """Whether the expression at `span` is sorted, or only counted or tested. A sort by key leaves ties unsorted."""
        statement = self.at(place)
        if statement is None:
            return False
        for node in statement.nodes():
            is_blind = called(node) in _IGNORING_ORDER and not getattr(node, "keywords", ())
            if isinstance(node, ast.Call | ast.SetComp) and (is_blind or isinstance(node, ast.SetComp)):
                start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
                if (start <= span[::2] and span[1::2] <= end) if span else called(node) == "sorted":
                    return True
        following = (reader for name in statement.writes for reader in self._readers[name])
        users = [reader for reader in following if reader.first > statement.last and reader.guard is statement.guard]
        first = min(users, key=lambda reader: reader.first, default=None)
        return first is not None and any(name == "sort" and not call.keywords for name, call in first.calls())

    def calling(self, *functions: str) -> list[Place]:
        """Where one of these built-in functions is called."""
        calls = ((s, call) for s in self._statements for name, call in s.calls() if name in functions)
        return [(statement.file, call.lineno) for statement, call in calls if isinstance(call.func, ast.Name)]

    def listing_a_set(self) -> list[Place]:
        """Where list() is given a set that is made on the spot, or under a name."""
        places = []
        for statement in self._statements:
            for name, call in statement.calls():
                writers = (w for read in self._source.read_by(call.args, statement.scope) for w in self._writers[read])
                values = (*call.args, *(value for writer in writers for value in writer.expressions))
                if name == "list" and any(isinstance(v, ast.Set | ast.SetComp) or called(v) == "set" for v in values):
                    place = statement.file, call.lineno
                    span = call.lineno, call.end_lineno or 0, call.col_offset, call.end_col_offset or 0
                    places += [] if self.ignores_order(place, span) else [place]
        return places
