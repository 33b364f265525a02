"""Names an error that is known without a log, as `watch` and records know one."""

from __future__ import annotations

import functools
import re

from ...model.wording import printable
from ..catalogue import Catalogue, Signature
from ..text.patterns import PatternSet
from ..text.windows import LINE_BYTES
from .tracebacks import EXCEPTION_CUE

EXCEPTION = Signature("exception", EXCEPTION_CUE, "user-code")  # any that no other signature knows
_ROLES = ("fault", "vague", "timeout", "echo", "outside", "ended")
_PLACE_IN_SOURCE = re.compile(r"\[[^\]]*\.(?:cc|cpp|h):\d+\]\W*")


@functools.lru_cache(maxsize=2)
def _candidates(catalogue: Catalogue) -> tuple[list[Signature], PatternSet]:
    signatures = [signature for signature in catalogue.of_log("job") if signature.role in _ROLES]
    return signatures, PatternSet([f"(?m){signature.pattern}" for signature in signatures])


def signature_of_error(text: str, catalogue: Catalogue) -> Signature:
    """`text` is as Python prints it, with the exception's name first."""
    signatures, patterns = _candidates(catalogue)
    matching = patterns.matching(text[: 2 * LINE_BYTES].encode(errors="replace"))
    return signatures[matching[0]] if matching else EXCEPTION


def brief(text: str, most: int = 200) -> str:
    """Without the place in torch's C++ that many errors begin with."""
    text = printable(_PLACE_IN_SOURCE.sub("", text)).strip()
    return text if len(text) <= most else f"{text[:most].rpartition(' ')[0] or text[:most]} ..."
