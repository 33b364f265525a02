"""Tells an episode's first fault from its echoes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from ..catalogue import Catalogue
from ..evidence import HARDWARE, Failure
from . import failures
from .errors import EXCEPTION
from .signs import NOBODY, Episode, Exit, Sign

_SIGKILL, _SIGTERM = -9, -15
_FOLLOW_UPS = (_SIGTERM, -6, -13)  # what launchers, NCCL's watchdog and a closed pipe do to the survivors
_CHAIN_LINES = 1000  # within which one rank's exceptions are of one chain
_CLOCK_SLACK = 2.0
_CRASHES = (-4, -7, -8, -11)
_SLIP = re.compile(r"(?:Name|Index|Key|Type|Attribute|ZeroDivision)Error")


def judge(episode: Episode, catalogue: Catalogue) -> Failure:
    _demote_the_survived(episode)
    return failures.completed(episode, _root_of(episode, catalogue))


def _demote_the_survived(episode: Episode) -> None:
    """Jobs print many an error of a library or a file and go on. Beside a better reason, such a one is only a hint."""
    faults = episode.of_role("fault")
    has_better = bool(episode.of_role("timeout", "outside")) or not all(sign.is_mention for sign in faults)
    slips = [sign for sign in faults if sign.signature is EXCEPTION and sign.is_uncaught and _SLIP.match(sign.text)]
    for sign in faults:
        is_handled = sign.signature.often_survived and any(
            sign.is_before(slip) and sign.speakers.keys() <= slip.speakers.keys() for slip in slips
        )
        if is_handled or (sign.is_mention and has_better):
            sign.signature = msgspec.structs.replace(
                sign.signature, role="hint", says="the job seems to have got past this"
            )


def _root_of(episode: Episode, catalogue: Catalogue) -> Failure:
    """From the evidence that says most to that which says least."""
    outside, deaths = _from_outside(episode, catalogue), _deaths(episode)
    timeouts, echoes, vague = episode.of_role("timeout"), episode.of_role("echo"), _own_signs(episode, "vague")
    if faults := [sign for sign in _own_signs(episode, "fault") if not (deaths and _was_caught(sign, episode))]:
        first = _most_telling(faults, catalogue)
        if outside is None or outside.signature.cause != "out-of-memory" or first.signature.cause != "killed":
            return failures.of_sign(episode, first)
    if outside and _explains_all(episode, outside, deaths, [*timeouts, *vague, *echoes]):
        return failures.of_outside(episode, outside, deaths)
    if deaths:
        return failures.of_deaths(episode, deaths)
    if vague and (vague[0].text or not (timeouts or echoes)):
        return failures.of_sign(episode, _most_telling(vague, catalogue))
    for echo in echoes:
        cause = echo.signature.cause
        if cause != "unknown" and not any(cause == "hang" or timeout.is_before(echo) for timeout in timeouts):
            return failures.of_sign(episode, echo)
    if timeouts:
        return failures.of_timeouts(episode, timeouts)
    if echoes and not _has_left_quietly(episode):
        return failures.of_sign(episode, _most_telling(echoes, catalogue))
    return failures.of_status(episode)


def _own_signs(episode: Episode, role: str) -> list[Sign]:
    """Without what a rank raised after it had timed out or lost a peer, or after the job was ended from outside."""

    def follows_from(sign: Sign, earlier: Sign) -> bool:
        is_general = sign.signature is EXCEPTION
        if sign.signature.cause in HARDWARE or not earlier.is_before(sign):
            return False
        if earlier.role == "outside":
            return is_general or sign.signature.cause in ("killed", "crash", "unknown")
        if sign.first_speaker == NOBODY:
            return is_general and earlier.role == "timeout"
        is_same_rank = sign.first_speaker in earlier.speakers
        return is_same_rank and (earlier.role == "timeout" or (is_general and earlier.is_exception))

    causes = episode.of_role("timeout", "echo", "outside")
    return [sign for sign in episode.of_role(role) if not any(follows_from(sign, earlier) for earlier in causes)]


def _was_caught(sign: Sign, episode: Episode) -> bool:
    """As is an optional import's error that the program prints. No process has exited with it."""
    is_common = sign.signature is EXCEPTION or sign.signature.cause == "environment"
    is_printed = bool(sign.frames) and not sign.is_uncaught
    return is_common and is_printed and not any(end.status > 0 and end.pid for end in episode.exits.values())


def _most_telling(signs: Sequence[Sign], catalogue: Catalogue) -> Sign:
    """Of the first rank's chain of exceptions, the one that the catalogue has first, or else the uncaught one."""
    if broken := [sign for sign in signs if sign.signature.cause in HARDWARE and sign.role == "fault"]:
        return min(broken, key=lambda sign: sign.signature.cause != "gpu-fault")  # its peers then report their links
    first = min(signs, key=lambda sign: sign.time or 0) if all(sign.time for sign in signs) else signs[0]
    chain = [
        sign
        for sign in signs
        if first.first_speaker in sign.speakers or first.first_speaker[0] is None
        if sign.cited.file == first.cited.file and abs(sign.cited.line - first.cited.line) < _CHAIN_LINES
    ]
    if known := [sign for sign in chain if sign.signature in catalogue.signatures]:
        best = min(known, key=lambda sign: (catalogue.signatures.index(sign.signature), not sign.frames))
        return best if best.frames else replace(best, frames=next((s.frames for s in chain if s.frames), ()))
    return next((sign for sign in chain if sign.is_uncaught), chain[-1])


def _from_outside(episode: Episode, catalogue: Catalogue) -> Sign | None:
    """A launcher only knows that it was cancelled, and its scheduler may know why."""

    def vagueness(sign: Sign) -> tuple[bool, int]:
        return sign.signature.cause == "cancelled", catalogue.signatures.index(sign.signature)

    return min(episode.of_role("outside"), key=vagueness, default=None)


def _explains_all(episode: Episode, outside: Sign, deaths: list[Exit], others: list[Sign]) -> bool:
    """Slurm also cancels a step when one of its tasks has failed, and a job that hangs runs into its time limit."""
    if outside.signature.cause not in ("cancelled", "time-limit"):
        return True
    if episode.ends_the_rest and outside.signature.name == "launcher-signal":
        return False
    place, first = next((n, sign) for n, sign in enumerate(episode.signs.values()) if sign.role == "outside")
    has_reason = "DUE TO" in outside.text  # then what stands above it may merely have been written first

    def is_earlier(time: float | None, stands_above: bool) -> bool:
        if time is None or first.time is None:
            return stands_above
        return time < first.time - _CLOCK_SLACK * (not stands_above)

    ends = [end for end in deaths if end.status != _SIGTERM]
    if outside.signature.name == "slurm-cancel":
        ends += [end for end in episode.exits.values() if end.status > 0]
        if "*** STEP" in outside.text and any(end.status in _CRASHES and end.time is None for end in ends):
            return False  # srun tells of the task only after the step
    if any(is_earlier(end.time, end.after <= place and not has_reason) for end in ends):
        return False
    own = [s for s in others if s.text and not has_reason and (s.time or s.role == "vague")]
    return not any(is_earlier(sign.time, sign.is_before(first)) for sign in [*episode.of_role("timeout"), *own])


def _deaths(episode: Episode) -> list[Exit]:
    """Of the processes that died of the first signal that neither their launcher nor NCCL's watchdog has sent."""
    timeouts, first = episode.of_role("timeout"), next(iter(episode.exits.values()), None)
    waiting, has_complaints = episode.ranks_of(*timeouts), bool(episode.of_role("timeout", "echo", "vague"))

    def is_own(end: Exit) -> bool:
        if end.status >= 0 or end.pid in episode.closed or end.rank in waiting:
            return False
        if end.status in _FOLLOW_UPS:
            return end is first and not has_complaints
        return not (timeouts and end.status == _SIGKILL and end.after and end.pid is None)  # srun clears a job away

    ends = list(filter(is_own, episode.exits.values()))
    return [end for end in ends if end.status == ends[0].status]


def _has_left_quietly(episode: Episode) -> bool:
    """Whether the first rank to exit is one that never complained."""
    complaining = episode.ranks_of(*episode.of_role("echo"))
    first = next(iter(episode.exits.values()), None)
    return bool(complaining) and first is not None and first.rank is not None and first.rank not in complaining
