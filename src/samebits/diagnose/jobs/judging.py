"""Tells an episode's first fault from its echoes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...model.findings import Finding, Location
from ...model.wording import ranks_in_words
from ..catalogue import Catalogue, usual_action
from ..evidence import HARDWARE, Failure
from .errors import EXCEPTION, brief
from .exits import cause_of_status, number_in, signal_name, signal_number
from .signs import Episode, Exit, Sign
from .waiting import wait_of

_SIGKILL, _SIGTERM, _SIGABRT, _SIGPIPE = -9, -15, -6, -13
_CHAIN_LINES = 1000  # within which one rank's exceptions are of one chain
_CLOCK_SLACK = 2.0
_ADVICE = {
    "killed": "The log does not say who sent it. It is most often the kernel, for lack of host memory: add the "
    "node's kernel log (dmesg -T), or `sacct` or `kubectl describe pod` of the job.",
    "crash": "Add the node's kernel log (dmesg -T), which names the library. PYTHONFAULTHANDLER=1 prints the Python "
    "stack of a crash.",
    "unknown": "Add the standard error of every rank, and the nodes' kernel logs (dmesg -T).",
}


def judge(episode: Episode, catalogue: Catalogue) -> Failure:
    faults, timeouts = _own_signs(episode, "fault"), episode.of_role("timeout")
    outside, deaths = _from_outside(episode, catalogue), _deaths(episode)
    vague, echoes = _own_signs(episode, "vague"), episode.of_role("echo")
    if faults and not (outside and _first_fault(faults, catalogue).signature.cause in ("killed", "crash")):
        failure = _of_sign(episode, _first_fault(faults, catalogue))
    elif outside and _explains_all(episode, outside, deaths, [*timeouts, *vague, *echoes]):
        failure = _of_outside(episode, outside, deaths)
    elif deaths:
        failure = _of_deaths(episode, deaths)
    elif vague and (vague[0].text or not (timeouts or echoes)):
        failure = _of_sign(episode, _first_fault(vague, catalogue))
    elif telling := _telling_echo(episode, echoes, timeouts):
        failure = _of_sign(episode, telling)
    elif timeouts:
        failure = _of_timeouts(episode, timeouts)
    elif echoes and not _left_quietly(episode):
        failure = _of_sign(episode, _first_fault(echoes, catalogue))
    else:
        failure = _of_status(episode)
    return _completed(episode, failure)


def _is_before(one: Sign, other: Sign) -> bool:
    if one.cited.file == other.cited.file and (one.time is None or other.time is None):
        return one.cited.line < other.cited.line
    return one.time is not None and other.time is not None and one.time < other.time


def _own_signs(episode: Episode, role: str) -> list[Sign]:
    """Without what a rank raised after it had timed out or lost a peer, or after the job was ended from outside."""
    earlier = episode.of_role("timeout", "echo", "outside")

    def follows_from(sign: Sign, cause: Sign) -> bool:
        if sign.signature.cause in HARDWARE or not _is_before(cause, sign):
            return False
        if cause.role == "outside":
            return sign.signature is EXCEPTION or sign.signature.cause in ("killed", "crash", "unknown")
        is_same_rank = sign.first_speaker in cause.speakers and sign.first_speaker != (None, None, None)
        is_unlabelled = sign.first_speaker == (None, None, None) and not episode.ranks_of(*episode.of_role("echo"))
        if cause.role == "timeout":
            return is_same_rank or (is_unlabelled and sign.signature is EXCEPTION)
        return is_same_rank and cause.is_exception and sign.signature is EXCEPTION

    return [sign for sign in episode.of_role(role) if not any(follows_from(sign, cause) for cause in earlier)]


def _first_fault(signs: Sequence[Sign], catalogue: Catalogue) -> Sign:
    """Of the first rank's chain of exceptions, the most telling one, or else the last."""
    if broken := [sign for sign in signs if sign.signature.cause in HARDWARE and sign.role == "fault"]:
        return broken[0]
    first = min(signs, key=lambda s: s.time or 0) if all(sign.time for sign in signs) else signs[0]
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
    signs = episode.of_role("outside")
    return min(
        signs, key=lambda s: (s.signature.cause == "cancelled", catalogue.signatures.index(s.signature)), default=None
    )


def _explains_all(episode: Episode, outside: Sign, deaths: list[Exit], others: list[Sign]) -> bool:
    """Slurm also cancels a step when one of its tasks has failed, and a job that hangs runs into its time limit."""
    if outside.signature.cause not in ("cancelled", "time-limit"):
        return True
    place = next(number for number, sign in enumerate(episode.signs.values()) if sign.role == "outside")
    first = episode.of_role("outside")[0]

    def is_earlier(time: float | None, by_order: bool) -> bool:
        return by_order if time is None or first.time is None else time < first.time - _CLOCK_SLACK * (not by_order)

    is_told = "DUE TO" in outside.text  # then the ranks' complaints may merely be written first
    if any(is_earlier(end.time, end.after <= place and not is_told) for end in deaths if end.status != _SIGTERM):
        return False
    if outside.signature.name == "slurm-cancel" and any(
        e.status > 0 and e.after <= place for e in episode.exits.values()
    ):
        return False
    signs = (s for s in others if s.role == "timeout" or (s.text and not is_told and (s.time or s.role == "vague")))
    return not any(is_earlier(sign.time, _is_before(sign, first)) for sign in signs)


def _deaths(episode: Episode) -> list[Exit]:
    """By a signal that neither the launcher nor NCCL's watchdog has sent."""
    has_complained = bool(episode.of_role("timeout", "echo", "vague"))
    ends = [end for end in episode.exits.values() if end.status < 0 and end.pid not in episode.closed]
    first = next(iter(episode.exits.values()), None)
    ends = [
        end for end in ends if end.status not in (_SIGABRT, _SIGTERM, _SIGPIPE) or (end is first and not has_complained)
    ]
    if episode.of_role("timeout"):  # a rank that has timed out and is killed later is only being cleared away
        waiting = episode.ranks_of(*episode.of_role("timeout"))
        ends = [
            end for end in ends if end.rank not in waiting and (end.pid or end.status != _SIGKILL or end.after == 0)
        ]
    return [end for end in ends if end.status == ends[0].status]


def _telling_echo(episode: Episode, echoes: list[Sign], timeouts: list[Sign]) -> Sign | None:
    telling = (sign for sign in echoes if sign.signature.cause != "unknown")
    return next(
        (s for s in telling if not any(_is_before(t, s) or s.signature.cause == "hang" for t in timeouts)), None
    )


def _left_quietly(episode: Episode) -> bool:
    """Whether a rank exited that never complained."""
    complaining = episode.ranks_of(*episode.of_role("echo"))
    first = next(iter(episode.exits.values()), None)
    return bool(complaining) and first is not None and first.rank is not None and first.rank not in complaining


def _ranks_of_exits(episode: Episode, ends: Iterable[Exit]) -> tuple[int, ...]:
    """A local rank is the rank on a single node, and a task is one without a launcher."""
    is_one_node = len(episode.hosts) <= 1 and max(episode.size - 1, *episode.ranks, 0) <= max(len(episode.closed), 7)
    ranks = (
        end.rank if end.rank is not None else end.local if is_one_node and end.task is None else
        None if episode.has_launcher else end.task
        for end in ends
    )  # fmt: skip
    return tuple(sorted({rank for rank in ranks if rank is not None}))


def _subject(ranks: Sequence[int], otherwise: str = "the job") -> str:
    return ranks_in_words(ranks) if ranks else otherwise


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.:')}{'.' * (not text.endswith('?'))}"


def _of_sign(episode: Episode, sign: Sign) -> Failure:
    signature, is_own = sign.signature, sign.role != "echo"
    alike = [
        s
        for s in episode.signs.values()
        if s.signature is signature and (signature is not EXCEPTION or s.text == sign.text)
    ]
    ranks = tuple(sorted(episode.ranks_of(*alike)))
    if not ranks and is_own and len(sign.speakers) == 1:
        ranks = _ranks_of_exits(episode, [end for end in episode.exits.values() if end.status > 0])
    says = signature.says or (f"raised {brief(sign.text)}" if sign.is_exception else f"said: {brief(sign.text)}")
    happened = says if signature.name == "kubernetes-start" else f"{_subject(ranks)} {says}"
    unexplained = "" if is_own or signature.cause != "unknown" else " The logs do not show what failed first."
    hosts = {host for _, _, host in sign.speakers if host}
    finding = Finding(
        signature.cause,
        _sentence(
            f"{happened}: {brief(sign.text, 150)}" if signature.says and sign.is_exception and is_own else happened
        )
        + unexplained,
        ranks=ranks if is_own and ranks else None,
        locations=(*sign.frames, sign.cited),
        advice=signature.advice
        or _ADVICE.get(signature.cause)
        or ("Fix the script." if signature is EXCEPTION else None),
        action=signature.what_to_do,
        node=hosts.pop() if len(hosts) == 1 and is_own else None,
    )
    pids = frozenset(filter(None, [number_in(sign.fields, "pid")]))
    return Failure(finding, happened, sign.role != "fault" or signature.may_be_hardware, signature.no_device, pids=pids)


def _of_outside(episode: Episode, sign: Sign, deaths: list[Exit]) -> Failure:
    signature = sign.signature
    name = signal_name(signal_number(sign.fields["signal"])) if "signal" in sign.fields else ""
    says = (signature.says or brief(sign.text)).replace("a signal", name or "a signal")
    advice = {
        "SIGHUP": "Its terminal was closed. nohup does not protect torchrun: use tmux, setsid or a scheduler.",
        "SIGTERM": "A person, a scheduler or a wrapper's time limit sent it. The log does not say which.",
    }.get(name, signature.advice)
    victims = deaths if signature.cause == "out-of-memory" else []
    hosts = [
        host for other in episode.of_role("outside") if other.signature is signature for _, _, host in other.speakers
    ]
    finding = Finding(
        signature.cause,
        _sentence(says),
        ranks=_ranks_of_exits(episode, victims) or None,
        locations=(sign.cited, *(end.cited for end in victims[:1])),
        advice=advice,
        action=signature.what_to_do,
        node=next(filter(None, [*(end.host for end in victims), *hosts]), None)
        if signature.cause != "cancelled"
        else None,
    )
    return Failure(finding, says[0].lower() + says[1:], signature.may_be_hardware)


def _of_deaths(episode: Episode, deaths: list[Exit]) -> Failure:
    ranks, (cause, what) = _ranks_of_exits(episode, deaths), cause_of_status(deaths[0].status)
    happened = f"{_subject(ranks, 'a process of the job')} {what.replace('was ', 'were ') if len(ranks) > 1 else what}"
    advice = _ADVICE.get(cause)
    if signal_name(-deaths[0].status) == "SIGBUS":
        advice = "It is most often a full /dev/shm, or a mapped file that has changed or gone."
    finding = Finding(cause, _sentence(happened), None, ranks or None, locations=(deaths[0].cited,), advice=advice)
    finding = replace(finding, action=usual_action(cause), node=deaths[0].host)
    return Failure(finding, happened, is_symptom=True, pids=frozenset(end.pid for end in deaths if end.pid))


def _of_timeouts(episode: Episode, timeouts: list[Sign]) -> Failure:
    wait = wait_of(episode, timeouts)
    cited = tuple(sign.cited for sign in timeouts[:2])
    action = "fix-job" if wait.is_mismatch else "restart"
    finding = Finding("hang", wait.summary, None, wait.culprits, locations=cited, advice=wait.advice, action=action)
    return Failure(finding, wait.happened, not wait.is_mismatch, waited=wait.seconds)


def _of_status(episode: Episode) -> Failure:
    first = next(iter(episode.exits.values()), None)
    alike = [end for end in episode.exits.values() if first and end.status == first.status]
    ranks = _ranks_of_exits(episode, alike[:1] if episode.of_role("echo") else alike)
    happened = f"{_subject(ranks)} {cause_of_status(first.status)[1] if first else 'failed'}"
    cited = (first.cited,) if first else tuple(filter(None, [episode.ending]))
    summary = f"{_sentence(happened)} The logs do not show why."
    finding = Finding(
        "unknown", summary, None, ranks or None, locations=cited, advice=_ADVICE["unknown"], action="restart"
    )
    return Failure(replace(finding, node=first.host if first else None), happened, is_symptom=True)


def _completed(episode: Episode, failure: Failure) -> Failure:
    finding, ranks = failure.finding, set(failure.finding.ranks or ())
    shown = {(place.file, place.line) for place in finding.locations}
    others = [sign for sign in episode.signs.values() if (sign.cited.file, sign.cited.line) not in shown]
    facts, cited = list[tuple[str, str]](), list[Location]()
    echoes = [sign for sign in others if sign.role in ("echo", "timeout")]
    if (
        echoes
        and finding.cause not in ("hang", "unknown")
        and (complaining := sorted(episode.ranks_of(*echoes) - ranks))
    ):
        facts.append(("echoes", f"{ranks_in_words(complaining)} only {echoes[0].signature.says or 'timed out'}"))
    if ends := [sign for sign in others if sign.role == "outside" and sign.signature.cause == "time-limit"]:
        facts.append(("then", ends[0].signature.says))
    for hint in [sign for sign in others if sign.role == "hint"][:2]:
        cited.append(replace(hint.cited, note=hint.signature.says or None))
    if episode.went_on:
        facts.append(("then", "the log has further steps, so the job was started again"))
    hosts = {end.host for end in episode.exits.values() if end.rank in ranks} | {
        episode.gpus[r].host for r in ranks & episode.gpus.keys()
    }
    node = finding.node or (next(iter(hosts - {None})) if len(hosts - {None}) == 1 else None)
    time = min(episode.times, default=None)
    finding = replace(finding, facts=tuple(facts), locations=(*finding.locations, *cited), node=node, time=time)
    every_host = episode.hosts | {gpu.host for gpu in episode.gpus.values() if gpu.host}
    pids = failure.pids | {end.pid for end in episode.exits.values() if end.pid}
    waited = max((number_in(s.fields, "milliseconds") or 0 for s in episode.of_role("timeout")), default=0) / 1000
    return replace(
        failure, finding=finding, time=time, waited=waited, hosts=frozenset(every_host), pids=pids, gpus=episode.gpus
    )
