"""Names an error that is known without a log, as `watch` and records know one."""

from __future__ import annotations

import functools

from ..catalogue import Catalogue, Signature
from ..text.patterns import PatternSet
from ..text.windows import LINE_BYTES
from .reader import EXCEPTION

_ROLES = ("fault", "vague", "timeout", "echo", "outside")


@functools.lru_cache(maxsize=2)
def _candidates(catalogue: Catalogue) -> tuple[list[Signature], PatternSet]:
    signatures = [signature for signature in catalogue.of_log("job") if signature.role in _ROLES]
    return signatures, PatternSet([f"(?m){signature.pattern}" for signature in signatures])


def signature_of_error(text: str, catalogue: Catalogue) -> Signature:
    """`text` is as Python prints it, with the exception's name first."""
    signatures, patterns = _candidates(catalogue)
    matching = patterns.matching(text[: 2 * LINE_BYTES].encode(errors="replace"))
    return signatures[matching[0]] if matching else EXCEPTION
