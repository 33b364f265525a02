"""Turns the evidence of two traced runs into pins worth trying, the likeliest first. Only runs can convict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..dataflow.flow import Flow
from ..dataflow.seeds import feeds_a_seed
from ..model.pins import PINS
from ..model.sources import Place, Seeding, Source
from ..model.wording import ranks_in_words
from .links import LATER, UNLINKED, Links
from .origin import How, Origin
from .sightings import Sighting

_LIBRARIES = {"torch": "torch", "numpy": "NumPy", "python": "Python"}
_SEED_CALLS = {"torch": "torch.manual_seed", "numpy": "np.random.seed", "python": "random.seed"}
_PRIVATE_FIXES = {
    "torch": "Call manual_seed(seed) on that generator, in place of seed().",
    "numpy": "Give that generator a seed, as in default_rng(seed). np.random.seed() does not reach it.",
    "python": "Give that generator a seed, as in random.Random(seed). random.seed() does not reach it.",
}
_SET_PINS = {"strings": "hash-seed", "objects": "instance-order", "addresses": "addresses"}
_BLUNT = 12  # added for a pin that does more than remove this one source
_RIVALS = 2

Noted = tuple[Place, str]


@dataclass(frozen=True)
class Suspect:
    pin: str
    doubt: int  # the lowest is tried first
    story: str  # what happens if this is the cause; {here} stands for the first of its places
    places: tuple[Noted, ...] = ()
    lasting_fix: str | None = None  # where more can be said than the catalogue does
    other_cause: str | None = None
    evident: bool = False  # the trace shows the fault itself, so it can be named even if no pin cures it
    rivals: tuple[Noted, ...] = ()  # other places that the same pin covers, and that may be the fault instead

    @property
    def is_linked(self) -> bool:
        return self.doubt < UNLINKED

    @property
    def cause(self) -> str:
        return self.other_cause or PINS[self.pin].cause


@dataclass(frozen=True)
class Evidence:
    seen: Sequence[Sighting]
    flow: Flow
    origin: Origin | None = None
    ranks: tuple[int, ...] = ()
    thread_counts: tuple[int, ...] = ()  # of the two runs, at the step where they part
    on_gpu: bool = False
    hash_seeds_differ: bool = True
    follows_hash_seed: bool = False  # a run that was given an earlier one's hash seed repeated it
    follows_memory: bool = False
    hides_listed_sets: bool = False  # from Python 3.13 on, list() reads a set without iterating it


def suspects_in(evidence: Evidence) -> list[Suspect]:
    """One for each pin. Further places with the same pin are added to the likeliest."""
    links = Links(evidence.flow, evidence.origin, evidence.seen, evidence.ranks)
    rules = (_unseeded, _reseeded, _shared, _clocks, _hashes, _listings, _arrivals, _memory, _kernels)
    best: dict[str, Suspect] = {}
    for suspect in sorted((s for rule in rules for s in rule(evidence, links)), key=lambda s: s.doubt):
        first = best.setdefault(suspect.pin, suspect)
        is_traced = suspect.pin == "seed-torch" and evidence.origin is not None and evidence.origin.how is How.RANDOM
        is_new = bool(suspect.places) and suspect.places[0][0] not in dict((*first.places, *first.rivals))
        if is_new and suspect.doubt < LATER and not is_traced and len(first.rivals) < _RIVALS:
            best[suspect.pin] = replace(first, rivals=(*first.rivals, suspect.places[0]))
    return list(best.values())


def _varying(evidence: Evidence, *sources: Source) -> list[Sighting]:
    return [sighting for sighting in evidence.seen if sighting.differs and sighting.event.source in sources]


def _seen(evidence: Evidence, source: Source) -> list[Sighting]:
    return [sighting for sighting in evidence.seen if sighting.event.source is source]


def _at(sighting: Sighting | None, note: str) -> tuple[Noted, ...]:
    return ((sighting.place, note),) if sighting is not None and sighting.place is not None else ()


def _global_seeds(evidence: Evidence, library: str, source: Source) -> list[Sighting]:
    seeds = (s for s in evidence.seen if s.event.source is source and s.event.library == library)
    return [seed for seed in seeds if not seed.event.generator and seed.event.lines]


def _unseeded(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    for draw in _varying(evidence, Source.DRAW):
        library, seeding = draw.event.library, draw.event.seeding
        pin, doubt, call = f"seed-{library}", links.of(draw) + 1, _SEED_CALLS[library]
        generator = f"{_LIBRARIES[library]}'s global generator"
        drawn = _at(draw, f"{draw.event.name} draws here")
        seeds = [s for s in _global_seeds(evidence, library, Source.SEED) if s.event.worker == draw.event.worker]
        if seeding is Seeding.SYSTEM:
            reseed = next(iter(_global_seeds(evidence, library, Source.RESEED)), None)
            story = f"{generator} is reseeded from the system's entropy{{here}}."
            fix = f"Call {call}(seed) there, with a number that is never None."
            yield Suspect(pin, doubt, story, (*_at(reseed, "reseeded here"), *drawn), fix)
        elif seeding is Seeding.FORK:
            story = "A forked worker draws from Python's global generator{here}, which each fork reseeds from entropy."
            yield Suspect(pin, doubt, story, drawn, "Seed it in the worker: random.seed(seed + task_index).")
        elif seeding is not Seeding.NEVER:
            yield Suspect(pin, doubt + UNLINKED, f"A {_LIBRARIES[library]} generator is unseeded{{here}}.", drawn)
        elif late := next((seed for seed in seeds if seed.ranks & draw.ranks), None):
            story = f"{generator} is drawn from{{here}}, before it is seeded."
            fix = f"Call {call}(seed) before that draw."
            yield Suspect(pin, doubt, story, (*drawn, *_at(late, "seeded here, too late")), fix)
        elif seeds:
            ranks = ranks_in_words(sorted(seeds[0].ranks), 8)
            story = f"{generator} is drawn from{{here}}, but is seeded on {ranks} only."
            places = (*drawn, *_at(seeds[0], f"runs on {ranks} only"))
            yield Suspect(pin, doubt, story, places, f"Call {call}(seed + rank) on every rank.")
        else:
            story = f"{generator} is drawn from{{here}}, and has not been seeded."
            fix = f"Call {call}(seed) at the start; with several ranks that should draw other numbers, seed + rank."
            yield Suspect(pin, doubt, story, drawn, fix)


def _reseeded(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    """Private generators, and the system's own entropy."""
    draws = [draw for draw in _varying(evidence, Source.DRAW) if draw.event.seeding is Seeding.PRIVATE]
    for draw in (draw for draw in draws if draw.event.reseeded_at is not None):
        made = tuple((place, "gets no seed here") for place in (draw.event.reseeded_at or ())[:1])
        yield _private(draw.event.library, links.of(draw) + 1, (*made, *_at(draw, "drawn from here")))
    for reseed in (reseed for reseed in _seen(evidence, Source.RESEED) if reseed.event.generator):
        # A copy, as in a spawned worker, is not known as the generator that was made here.
        library = reseed.event.library
        copy = links.nearest(d for d in draws if d.event.library == library and d.event.reseeded_at is None)
        yield _private(library, max(copy, min(links.of(reseed), copy + LATER)) + 3, _at(reseed, "gets no seed here"))
    seed = min(_varying(evidence, Source.SEED), key=links.of, default=None)
    for taken in _varying(evidence, Source.ENTROPY):
        is_seed = seed is not None and taken.place is not None and feeds_a_seed(evidence.flow, taken.place)
        cause = f"rng-{seed.event.library}" if seed and is_seed else None
        story = f"{'A seed is made from' if is_seed else 'Training depends on'} the system's entropy{{here}}."
        places = _at(taken, "entropy is read here")
        yield Suspect("entropy", links.of(taken) + (1 if is_seed else _BLUNT), story, places, other_cause=cause)


def _private(library: str, doubt: int, places: tuple[Noted, ...]) -> Suspect:
    story = f"A private {_LIBRARIES[library]} generator takes its seed from the system's entropy{{here}}."
    return Suspect(f"seed-{library}", doubt, story, places, _PRIVATE_FIXES[library])


def _shared(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    draws = [draw for draw in _varying(evidence, Source.DRAW) if draw.shared]
    for draw in draws:
        event = draw.event
        is_global = event.seeding is not Seeding.PRIVATE
        generator = f"{_LIBRARIES[event.library]}{chr(39) + 's global' if is_global else ''} generator"
        story = (
            f"Threads share {'' if is_global else 'a '}{generator}{{here}}, so timing decides which gets which numbers."
        )
        rivals = (d for d in draws if d.event.library == event.library and d.event.thread != event.thread)
        places = (*_at(draw, f"{event.thread} draws here"), *_at(next(rivals, None), "another thread draws here"))
        doubt, fix = links.of(draw) + 2, PINS["thread-generators"].lasting_fix
        if is_global:
            yield Suspect("thread-generators", doubt, story, places, evident=event.seeding is Seeding.GIVEN)
        yield Suspect("one-worker", doubt + _BLUNT * (1 + is_global) // 2, story, places, fix, "threads", not is_global)


def _clocks(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    seed = min(_varying(evidence, Source.SEED), key=links.of, default=None)
    for reading in _varying(evidence, Source.CLOCK, Source.PROCESS_ID):
        is_clock = reading.event.source is Source.CLOCK
        what = "the clock" if is_clock else "the process id"
        places, doubt = _at(reading, f"{reading.event.name}() is read here"), links.of(reading)
        if reading.place is not None and feeds_a_seed(evidence.flow, reading.place):
            story = f"A seed is made from {what}{{here}}."
            yield Suspect("clock-seeds", doubt + 1, story, (*places, *_at(seed, "the seed differs here")))
        story = f"Training depends on {what}, which is read{{here}}."
        yield Suspect("clock" if is_clock else "process-id", doubt + _BLUNT, story, places)


def _hashes(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    trust = 20 * evidence.follows_hash_seed
    for members in _varying(evidence, Source.SET):
        holds = members.event.name
        pin = _SET_PINS.get(holds, "object-order")
        is_harmless = members.place is not None and evidence.flow.ignores_order(members.place, members.event.span)
        doubt = links.of(members) + 1 + 6 * (not members.event.direct) + UNLINKED * is_harmless
        why = "the hash seed, which changes" if holds == "strings" else "their addresses, which change"
        noun = "objects" if holds == "addresses" else holds
        story = f"A set of {noun} is iterated{{here}}, and its order follows {why} in each run."
        fix = "Sort the set there: sorted(...)." if holds == "strings" else None
        doubt += _BLUNT * (pin == "addresses") - trust * (pin == "hash-seed" and doubt < UNLINKED)
        yield Suspect(pin, doubt, story, _at(members, "the set is iterated here"), fix)
    for place in evidence.flow.calling("hash") if evidence.hash_seeds_differ else ():
        story = "hash() is used{here}, and Python salts the hashes of strings anew in each run."
        fix = "Use zlib.crc32(text.encode()) or hashlib there, in place of hash()."
        doubt = links.of_place(place) + 2
        yield Suspect("hash-seed", doubt - trust * (doubt < UNLINKED), story, ((place, "hash() is called here"),), fix)
    for place in evidence.flow.listing_a_set() if evidence.hides_listed_sets and evidence.hash_seeds_differ else ():
        story = "A set is made into a list{here}, and its order follows the hash seed, which changes in each run."
        doubt = links.of_place(place) + 2
        places = ((place, "the set is listed here"),)
        yield Suspect(
            "hash-seed", doubt - trust * (doubt < UNLINKED), story, places, "Use sorted() in place of list()."
        )
    for place in evidence.flow.calling("id"):
        story = "Training depends on an address, from id(){here}."
        yield Suspect("addresses", links.of_place(place) + 2 * _BLUNT, story, ((place, "id() is called here"),))
    if evidence.follows_hash_seed:
        yield Suspect("hash-seed", _BLUNT, "")


def _listings(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    for listing in _varying(evidence, Source.LISTING):
        is_harmless = listing.place is not None and evidence.flow.ignores_order(listing.place, listing.event.span)
        doubt = links.of(listing) + 1 + 6 * (not listing.event.direct) + UNLINKED * is_harmless
        story = "A directory is listed{here}, and its files come in another order in each run."
        yield Suspect("file-order", doubt, story, _at(listing, "the directory is listed here"))


def _arrivals(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    story = "Results are taken in the order in which workers finish{here}."
    for arrival in _varying(evidence, Source.ARRIVAL, Source.QUEUE):
        name = arrival.event.name
        if arrival.event.source is Source.QUEUE:
            if arrival.reordered:
                fix = "Number the items as they are handed out, and take them in that order; or use one producer."
                yield Suspect("one-worker", links.of(arrival) + 4, story, _at(arrival, name), fix, evident=True)
        elif arrival.reordered or name != "imap_unordered":
            instead = {"as_completed": "executor.map()", "imap_unordered": "imap()"}.get(name, "in_order=True")
            fix = f"Use {instead} there, which keeps the order of submission."
            yield Suspect("arrival-order", links.of(arrival) + 1, story, _at(arrival, name), fix)
    if any(draw.shared for draw in _varying(evidence, Source.DRAW)):
        return  # that says more than the line at which the threads start
    is_overwritten = evidence.origin is not None and evidence.origin.how in (How.OVERWRITTEN, How.KERNEL, How.UNSEEN)
    for started in _seen(evidence, Source.WORKERS):
        name = started.event.name
        story = f"Training depends on the timing of the {name} that starts{{here}}."
        doubt, places = min(links.of(started), LATER - _BLUNT - 1) + _BLUNT, _at(started, "the workers start here")
        if is_overwritten and "Thread" in name:
            fix = "Give each thread tensors of its own, or copy them before handing them over."
            yield Suspect("one-worker", doubt, f"{story} Threads seem to share a tensor.", places, fix, "threads")
        else:
            yield Suspect("one-worker", doubt, story, places)


def _memory(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    story = "Memory that is allocated{here} is read before it is written."
    origin = evidence.origin
    if origin is not None and origin.how is How.UNWRITTEN:
        yield Suspect("zero-memory", -30, story)
        return
    for allocation in _seen(evidence, Source.ALLOCATION):
        if (doubt := links.of(allocation)) < UNLINKED and (evidence.follows_memory or allocation.differs):
            places = _at(allocation, f"{allocation.event.name} allocates it")
            yield Suspect("zero-memory", doubt + (1 if evidence.follows_memory else 8), story, places)
    if evidence.follows_memory:
        yield Suspect("zero-memory", 2 * _BLUNT, "")


def _kernels(evidence: Evidence, links: Links) -> Iterator[Suspect]:
    origin = evidence.origin
    is_kernel = origin is not None and origin.how is How.KERNEL
    counts = _varying(evidence, Source.THREAD_COUNT)
    if counts or len(set(evidence.thread_counts)) > 1:
        places = _at(next(iter(counts), None), "the thread count is set here")
        story = "Ops round differently with another number of threads, and that number differs between runs{here}."
        yield Suspect("thread-count", -20 if is_kernel else _BLUNT, story, places)
        yield Suspect("one-thread", 2 * _BLUNT, story, places, PINS["thread-count"].lasting_fix, evident=is_kernel)
    elif origin is not None and is_kernel:
        name = origin.op.operator.name
        story = f"{name} gives different outputs for the same inputs{{here}}."
        doubts = {"deterministic-algorithms": -20, "one-thread": 2 * _BLUNT}
        if evidence.on_gpu:
            is_cudnn, is_attention = "convolution" in name or "cudnn" in name, "attention" in name
            doubts = {"deterministic-algorithms": -20, "cublas-workspace": 5, "cudnn": -25 if is_cudnn else 5}
            doubts["strict-algorithms"] = -25 if is_attention else 2 * _BLUNT
        if name in ("aten.put", "aten.put_"):  # deterministic mode only warns of most of its forms
            doubts["ordered-accumulation"] = _BLUNT
        # Another thread may have written to an input while the op read it.
        has_threads = any("Thread" in started.event.name for started in _seen(evidence, Source.WORKERS))
        is_evident = name.startswith("aten.") and not origin.doubtful and not has_threads
        for pin, doubt in doubts.items():
            yield Suspect(pin, doubt, story, other_cause="kernel", evident=is_evident)
    if origin is not None and origin.how is How.RECEIVED and evidence.on_gpu:
        yield Suspect("nccl-ring", 0, f"{origin.op.operator.name} adds in another order in each run{{here}}.")
