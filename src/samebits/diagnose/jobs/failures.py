"""Words an episode's root cause as a failure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...model.findings import Finding
from ...model.statuses import cause_of_status, signal_name
from ...model.wording import ranks_in_words
from ..catalogue import usual_action
from ..evidence import Failure
from ..naming import sentence
from .errors import EXCEPTION, brief
from .exits import number_in, signal_number
from .signs import Episode, Exit, Sign
from .waiting import seconds_waited, wait_of

_ADVICE = {
    "killed": "The log does not say who sent it. It is most often the kernel, for lack of host memory: add the "
    "node's kernel log (dmesg -T), or `sacct` or `kubectl describe pod` of the job.",
    "crash": "Add the node's kernel log (dmesg -T), which names the library. PYTHONFAULTHANDLER=1 prints the Python "
    "stack of a crash.",
    "unknown": "Add the standard error of every rank, and the nodes' kernel logs (dmesg -T).",
    "user-code": "It will fail in the same way until the script, or what it is given, changes.",
    "SIGBUS": "It is most often a full /dev/shm, or a mapped file that has changed or gone.",
}
_OUTSIDE_ADVICE = {
    "SIGHUP": "Its terminal was closed. nohup does not protect torchrun: use tmux, setsid or a scheduler.",
    "SIGTERM": "The log does not say who sent it: a person, a scheduler, a wrapper's time limit, or a daemon that "
    "frees memory. The node's journal may.",
}
_MOST_HINTS = 2


def of_sign(episode: Episode, sign: Sign) -> Failure:
    signature, is_own = sign.signature, sign.role != "echo"
    alike = [sign] if signature is EXCEPTION else [s for s in episode.signs.values() if s.signature is signature]
    ranks = tuple(sorted(episode.ranks_of(*alike)))
    if not ranks and is_own and len(sign.speakers) == 1:
        ranks = episode.ranks_of_exits(end for end in episode.exits.values() if end.status > 0)
    says = signature.says or f"{'raised' if sign.is_exception else 'said:'} {brief(sign.text)}"
    happened = f"{_subject(ranks)} {says}"
    if not is_own:
        summary = sentence(happened) + " The logs do not show what failed first." * (signature.cause == "unknown")
    else:
        summary = sentence(f"{happened}: {brief(sign.text, 150)}" if signature.says and sign.is_exception else happened)
    finding = Finding(
        signature.cause,
        summary,
        ranks=ranks if is_own and ranks else None,
        locations=(*sign.frames, sign.cited),
        advice=signature.advice or _ADVICE.get(signature.cause),
        action=signature.what_to_do,
        node=_only(sign.hosts) if is_own else None,
    )
    pids = frozenset(filter(None, [number_in(sign.fields, "pid")]))
    return Failure(finding, happened, sign.role != "fault" or signature.may_be_hardware, signature.no_device, pids=pids)


def of_outside(episode: Episode, sign: Sign, deaths: list[Exit]) -> Failure:
    signature = sign.signature
    name = signal_name(signal_number(sign.fields["signal"])) if "signal" in sign.fields else "a signal"
    happened = signature.says.replace("a signal", name) or f"the job was ended: {brief(sign.text)}"
    victims = deaths if signature.cause == "out-of-memory" else []
    hosts = [host for other in episode.of_role("outside") if other.signature is signature for host in other.hosts]
    finding = Finding(
        signature.cause,
        sentence(happened),
        ranks=episode.ranks_of_exits(victims) or None,
        locations=(sign.cited, *(end.cited for end in victims[:1])),
        advice=_OUTSIDE_ADVICE.get(name, signature.advice),
        action=signature.what_to_do,
        node=None if signature.cause == "cancelled" else _only(end.host for end in victims) or _only(hosts),
    )
    return Failure(finding, happened, signature.may_be_hardware)


def of_deaths(episode: Episode, deaths: list[Exit]) -> Failure:
    first, ranks = deaths[0], episode.ranks_of_exits(deaths)
    cause, what = cause_of_status(first.status)
    happened = f"{_subject(ranks, 'a process of the job')} {what.replace('was ', 'were ') if len(ranks) > 1 else what}"
    finding = Finding(
        cause,
        sentence(happened),
        ranks=ranks or None,
        locations=(first.cited,),
        advice=_ADVICE.get(signal_name(-first.status), _ADVICE.get(cause)),
        action=usual_action(cause),
        node=first.host,
    )
    return Failure(finding, happened, is_symptom=True)


def of_timeouts(episode: Episode, timeouts: list[Sign]) -> Failure:
    wait, cited = wait_of(episode, timeouts), tuple(sign.cited for sign in timeouts[:2])
    action = "fix-job" if wait.is_mismatch else "restart"
    finding = Finding("hang", wait.summary, ranks=wait.culprits, locations=cited, advice=wait.advice, action=action)
    return Failure(finding, wait.happened, not wait.is_mismatch)


def of_status(episode: Episode) -> Failure:
    ends = list(episode.exits.values())
    alike = ends[:1] if episode.of_role("echo") else [end for end in ends if end.status == ends[0].status]
    ranks = episode.ranks_of_exits(alike)
    happened = f"{_subject(ranks)} {cause_of_status(ends[0].status)[1] if ends else 'failed'}"
    finding = Finding(
        "unknown",
        f"{sentence(happened)} The logs do not show why.",
        ranks=ranks or None,
        locations=tuple(filter(None, [ends[0].cited if ends else episode.ending])),
        advice=_ADVICE["unknown"],
        action="restart",
        node=_only(end.host for end in alike),
    )
    return Failure(finding, happened, is_symptom=True)


def completed(episode: Episode, failure: Failure) -> Failure:
    """With what the rest of the episode adds, and what it can be joined by."""
    finding, ranks, time = failure.finding, set(failure.finding.ranks or ()), min(episode.times, default=None)
    hints = [replace(sign.cited, note=sign.signature.says or None) for sign in episode.of_role("hint")[:_MOST_HINTS]]
    hosts = [end.host for end in episode.exits.values() if end.rank in ranks]
    hosts += [episode.gpus[rank].host for rank in ranks & episode.gpus.keys()]
    facts, node = tuple(_further_facts(episode, finding)), finding.node or _only(hosts)
    return replace(
        failure,
        finding=replace(finding, facts=facts, locations=(*finding.locations, *hints), node=node, time=time),
        time=time,
        waited=seconds_waited(episode.of_role("timeout")),
        hosts=frozenset(episode.hosts | {gpu.host for gpu in episode.gpus.values() if gpu.host}),
        pids=failure.pids | {end.pid for end in episode.exits.values() if end.pid},
        gpus=episode.gpus,
    )


def _further_facts(episode: Episode, finding: Finding) -> Iterator[tuple[str, str]]:
    echoes = [sign for sign in episode.of_role("echo", "timeout") if sign.cited not in finding.locations]
    complaining = sorted(episode.ranks_of(*echoes).difference(finding.ranks or ()))
    if complaining and finding.cause not in ("hang", "unknown"):
        yield "echoes", f"{ranks_in_words(complaining)} only {echoes[0].signature.says or 'timed out'}"
    limits = [sign for sign in episode.of_role("outside") if sign.signature.cause == "time-limit"]
    if limits and finding.cause != "time-limit":
        yield "then", limits[0].signature.says
    if episode.went_on:
        yield "then", "the log has further steps, so the job was started again"


def _subject(ranks: Sequence[int], otherwise: str = "the job") -> str:
    return ranks_in_words(ranks) if ranks else otherwise


def _only(hosts: Iterable[str | None]) -> str | None:
    known = set(hosts) - {None}
    return known.pop() if len(known) == 1 else None
