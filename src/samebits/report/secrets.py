"""Masks tokens and passwords in what is meant to be passed on (docs/reference/reports.md)."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ..model.findings import Report

MASK = "***"

_Value = TypeVar("_Value")
_LEAST_LENGTH = 6  # a shorter secret is masked where it is named, and not wherever those letters occur
# In this trade a token is mostly a piece of text, so the name must end with the word, and not be one of a tokenizer.
_NAME = (
    r"(?:passw(?:or)?d|passphrase|[_-]pass|[_-]pwd|secret|credentials?|auth|authorization|cookie|signature|(?<![a-z])sig"
    r"|(?:api|access|secret|private|account|license|auth|wandb|app)[_-]?key(?:[_-]?id)?|(?<![a-z])key"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!cls_)(?<!sep_)(?<!mask_)(?<!next_)(?<!per_)(?<!per-)token)"
)
_IS_SECRET_NAME = re.compile(rf"(?i){_NAME}$")
_IS_VAGUE_NAME = re.compile(r"(?i)(?:^|[\s\"'.,(\[{?&;]|[_-](?=key|sig)|^--)(?:key|sig|signature|token|auth)$")
_QUOTED = r"\"(?P<double>[^\"\n]{1,4096})\"|'(?P<single>[^'\n]{1,4096})'"
# The name may stand in quotes, or in a subscript: "api_key": "x", environ["HF_TOKEN"] = "x", ['--token', 'x'].
_ASSIGNED = re.compile(
    rf"(?i){_NAME}(?P<sign>\\?[\"']?\]?(?:: str)? ?[=:] ?|[\"'], ?(?=[\"'])| +)(?!=)"
    rf"(?:(?:bearer|basic) +)?(?:[bfr]?(?:\\(?=\"))?(?:{_QUOTED})|[\"']?(?P<bare>[^\s\"'&,;]{{1,4096}}))"
)
_BY_SHAPE = re.compile(
    r"://[^\s/:@]{0,256}:(?P<in_url>[^\s/]{1,1024})@"
    r"|://(?P<as_user>[\w-]{20,1024})@"
    r"|(?i:\bbearer) +(?P<bearer>[\w.~+/=-]{12,})"
    r"|(?:^|\s)(?:-u|--user)[ =][\"']?[^\s:]{1,256}:(?P<of_user>[^\s\"']+)"
    r"|wandb login (?:--\S+ )*(?P<login>[\w-]{20,})"
    r"|hooks\.slack\.com/\w+/(?P<hook>[\w/]+)"
    r"|(?<![\w-])(?P<known>hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|xox[abeprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|nvapi-[\w-]{20,}|wandb_v1_\w{20,}"
    r"|pypi-[\w-]{40,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)
_NO_SECRET = re.compile(r"(?i)none|null|true|false|\*+|<[^<>]*>|\[[A-Z]+\]|\$?\{.*\}|\$\w+|[-=:.)\]}]+|--\w.*")
_EXPRESSION = re.compile(r"[A-Za-z_][\w.]*(?:[(\[].*|[)\]}:]*)|[(\[{].*")


def mask_report(report: Report) -> Report:
    """What is seen to be a secret in one place, or in the environment, is masked in every place."""
    texts: list[tuple[str, bool]] = []
    _with_texts(report, lambda text, is_code: texts.append((text, is_code)) or text)  # type: ignore[func-returns-value]
    found = {text[start:end] for text, is_code in set(texts) for start, end in _spans(text, is_code)}
    found |= {value for name, value in os.environ.items() if _is_secret(name, value) and not value.startswith("/")}
    everywhere = _masker(found)
    return _with_texts(report, lambda text, is_code: everywhere(mask_text(text, is_code)))


def with_command(report: Report, words: Sequence[str]) -> Report:
    """The command is kept without its secrets, so its echoes in the report must lose them now."""
    masked, found = [], set()
    for before, word in itertools.pairwise(["", *words]):
        name, _, value = word.partition("=")
        if before.startswith("-") and "=" not in before and _is_secret(before, word):
            spans = [(0, len(word))]
        else:
            spans = [(len(name) + 1, len(word))] if " " not in name and _is_secret(name, value) else list(_spans(word))
        found |= {word[start:end] for start, end in spans}
        masked.append(_without(word, spans))
    everywhere = _masker(found)
    report = _with_texts(report, lambda text, _: everywhere(text)) if found else report
    quoted = (
        word if re.fullmatch(r"[\w@%+=:,./-]+", word.replace(MASK, "x")) else shlex.quote(word) for word in masked
    )
    return dataclasses.replace(report, command=everywhere(" ".join(quoted)))


def mask_text(text: str, is_code: bool = False) -> str:
    return _without(text, _spans(text, is_code))


def _spans(text: str, is_code: bool = False) -> Iterator[tuple[int, int]]:
    for match in _BY_SHAPE.finditer(text):
        yield match.span(match.lastgroup or 0)
    position = 0
    while (assigned := _ASSIGNED.search(text, position)) is not None:
        group, sign = assigned.lastgroup or "bare", assigned["sign"]
        name = re.split(r"[^\w-]", text[max(assigned.start() - 64, 0) : assigned.start("sign")])[-1]
        is_flag_or_sign = (
            name.startswith("-") or sign.strip("\"', ") or (name.lower() == "password" and _is_odd(assigned[group]))
        )
        is_expression = group == "bare" and (is_code or sign == " = ") and _EXPRESSION.fullmatch(assigned[group])
        is_prose = group == "bare" and sign == ": " and "pass" not in name.lower() and assigned[group].isalpha()
        position = assigned.start(group)
        if is_flag_or_sign and not is_expression and not is_prose and _is_secret(name, assigned[group]):
            yield assigned.span(group)
            position = assigned.end()


def _is_secret(name: str, value: str) -> bool:
    if not value or not _IS_SECRET_NAME.search(name) or _NO_SECRET.fullmatch(value):
        return False
    if _IS_VAGUE_NAME.search(name):  # a dictionary has keys too, and a text has tokens
        is_credential = name.lower().endswith(("token", "auth"))
        return (
            len(value) >= _LEAST_LENGTH and (_is_odd(value) or name.startswith("-"))
            if is_credential
            else _is_key(value)
        )
    return True


def _is_odd(value: str) -> bool:
    """Neither a word nor a small number."""
    return not re.fullmatch(r"[A-Za-z][a-z]{0,14}[.:)]?|\d{1,8}|-?\d*\.\d*(?:e[-+]?\d+)?", value)


def _is_key(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=%-]{20,}", value))


def _without(text: str, spans: Iterable[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            kept += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*kept, text[position:]])


def _masker(secrets: Iterable[str]) -> Callable[[str], str]:
    longest_first = sorted((s for s in secrets if len(s) >= _LEAST_LENGTH and _is_odd(s)), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first[:1000])) or "(?!)")
    return lambda text: pattern.sub(MASK, text)


def _with_texts(value: _Value, change: Callable[[str, bool], str], is_code: bool = False) -> _Value:
    changed: Any = value
    if type(value) is str:
        changed = change(str(value), is_code)
    elif isinstance(value, tuple):
        changed = tuple(_with_texts(item, change, is_code) for item in value)
    elif isinstance(value, dict):
        changed = {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        holds_code = not getattr(value, "is_evidence", False)
        fields = {
            name: _with_texts(item, change, holds_code and name in ("source", "change"))
            for name, item in vars(value).items()
        }
        changed = dataclasses.replace(value, **fields)
    return changed  # type: ignore[no-any-return]
