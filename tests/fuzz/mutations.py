"""Damages bytes, text, documents and pickles. Each function takes a generator, and returns a changed copy."""

import json
import math
import pickle
import pickletools
import re

INTEGERS = [0, 1, -1, 2, 3, 7, 255, 65_536, 10**6, 2**31 - 1, 2**31, 2**32, 10**12, 2**62, 2**63, 2**64, -(2**63)]
INTEGERS += [10**30, 10**400]
FLOATS = [0.0, -0.0, -1.5, 0.5, 5e-324, 1e12, -1e12, 1e18, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", ".", "..", "/", "a/../..", "\0", "a\nb", "\ud800", "\udc80", "²", "٣", "\x1b[2J", "[/x]", "{0}%s"]
TEXTS += ["-1", "nan", "<&'\"", "x" * 5000, "9" * 5000, "[", "~nobody-here"]
NUMERALS = [*map(str, INTEGERS + FLOATS), "", "00", "99", "9999", "9" * 5000, "²", "٣", "1e999", "1.2.3", "NaN", "+Inf"]
# No serialiser writes these, so they are put in afterwards.
_WRITTEN = {"@deep": "[" * 20_000 + "]" * 20_000, "@nested": "[" * 400 + "]" * 400, "@digits": "9" * 5000}
_OTHERS = [None, True, False, [], {}, [[]], [None], {"a": 1}, *_WRITTEN]
_NUMBER = re.compile(rb"\d+(?:\.\d+)?")


def _repeated(change):
    def repeat(rng, value):
        for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
            value = change(rng, value)
        return value

    return repeat


@_repeated
def of_bytes(rng, data):
    start, size = rng.randrange(len(data) or 1), rng.choice([1, 1, 2, 4, 8, 64, 512])
    part, elsewhere = data[start : start + size], rng.randrange(len(data) or 1)
    if rng.random() < 0.08:
        return data[:start]
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in part[:1]) + part[1:]
    number = (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little")
    choices = [flipped, flipped, number, rng.randbytes(size), bytes(size), b"", part * 2, data[elsewhere:][:size]]
    return data[:start] + rng.choice(choices) + data[start + size :]


@_repeated
def of_text(rng, data):
    start, kind = rng.randrange(len(data) or 1), rng.randrange(10)
    if kind < 5 and (match := _NUMBER.search(data, start)):
        numeral = rng.choice(NUMERALS).encode()
        if kind == 0 and len(data) < 50_000:
            return re.sub(rb"(?<![\d.])%s(?![\d.])" % re.escape(match[0][:50]), numeral[:500], data)
        return data[: match.start()] + numeral + data[match.end() :]
    if kind == 5:  # a regular expression that backtracks meets its worst case in such a run
        part = data[start : start + rng.choice([1, 1, 2, 5, 20])]
        return data[:start] + part * (rng.choice([300, 60_000]) // (len(part) or 1)) + data[start:]
    if kind == 6:
        return data[:start] + rng.choice(TEXTS).encode(errors="surrogatepass") + data[start + rng.randrange(9) :]
    return b"".join(of_list(rng, data.splitlines(keepends=True))) if kind < 9 else of_bytes(rng, data)


def of_list(rng, items):
    """One is lost, doubled or moved."""
    items = list(items)
    if items:
        item = items.pop(rng.randrange(len(items)))
        for _ in range(rng.randrange(3)):
            items.insert(rng.randrange(len(items) + 1), item)
    return items


def odd(rng, value):
    """Mostly of the same type, which gets past a check of types."""
    alike = {int: INTEGERS, float: FLOATS, str: TEXTS, bool: [True, False]}.get(type(value))
    return rng.choice(alike if alike and rng.random() < 0.85 else rng.choice([INTEGERS, FLOATS, TEXTS, _OTHERS]))


def _of_node(rng, value):
    if not isinstance(value, list | tuple | dict) or not value or rng.random() < 0.02:
        return odd(rng, value)
    is_dict, kind = isinstance(value, dict), rng.random()
    pairs = list(value.items() if is_dict else enumerate(value))
    (place,) = rng.choices(range(len(pairs)), [math.sqrt(_size(item)) for _, item in pairs])
    key, item = pairs[place]
    if kind < 0.08:
        pairs = of_list(rng, pairs) if kind < 0.07 else []
    elif kind < 0.11:
        pairs[place] = (rng.choice(TEXTS), item) if is_dict else rng.choice(pairs)
    else:
        pairs[place] = key, _of_node(rng, item)
    return dict(pairs) if is_dict else type(value)(item for _, item in pairs)


of_tree = _repeated(_of_node)


def _size(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 1 + sum(map(_size, items))


def as_json(value, **how):
    text = json.dumps(value, **how)
    for mark, written in _WRITTEN.items():
        text = text.replace(f'"{mark}"', written)
    return text.encode()


def of_json(rng, data):
    return as_json(of_tree(rng, json.loads(data))) if rng.random() < 0.85 else of_text(rng, data)


def of_json_lines(rng, data):
    lines = data.splitlines()
    place = rng.randrange(len(lines))
    lines[place] = of_json(rng, lines[place])
    return b"\n".join(of_list(rng, lines) if rng.random() < 0.3 else lines) + b"\n"


def of_pickle(rng, data):
    """By whole instructions, so that most of it still parses."""
    found = list(pickletools.genops(data))
    ends = [start for _, _, start in found[1:]] + [found[-1][2] + 1]
    steps = [data[start:end] for (_, _, start), end in zip(found, ends, strict=True)]
    literals = [place for place, (opcode, _, _) in enumerate(found) if re.search("INT|UNICODE|LONG1", opcode.name)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        place, kind = rng.choice(literals), rng.random()
        if kind < 0.6:
            steps[place] = pickletools.optimize(pickle.dumps(odd(rng, found[place][1]), 2))[2:-1]
        elif kind < 0.8:
            steps[place] = steps[rng.choice(literals)]
        elif kind < 0.85:
            steps[place] += rng.choice([pickle.TUPLE1 * 5000, (pickle.DUP + pickle.TUPLE2) * 60])
        else:
            steps[rng.randrange(1, len(steps))] = rng.choice([b"", *rng.sample(steps, 3)])
    return b"".join(steps) + data[ends[-1] :]
