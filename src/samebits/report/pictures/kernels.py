"""The errors, the timings and the roofline of judged kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...model.kernels import FORWARD, Candidate, Interval, Roofline, Timing, Trial
from .plots import Bar, Bars, Dot, Plot, line_through, linear_axis, log_axis

_MOST_BARS = 40
_PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3}


def error_bars(candidate: Candidate) -> Bars | None:
    """Of too many trials, the worst are shown."""
    trials = list(candidate.trials)
    worst = sorted(trials, key=lambda trial: (trial.passed, -(trial.error or 0)))[:_MOST_BARS]
    if not worst:
        return None
    axis = log_axis([0.1, *(value for trial in worst for value in (trial.error or 0, trial.factor))], "{:g}x".format)
    title = "Error against float64, in multiples of the reference's own"
    title += f": the worst {len(worst)} of {len(trials)} trials" * (len(trials) > len(worst))
    return Bars(title, axis, [_error_bar(trial, axis.high) for trial in trials if trial in worst])


def timing_bars(candidates: Sequence[Candidate]) -> Iterator[Bars]:
    for direction in dict.fromkeys(timing.direction for candidate in candidates for timing in candidate.timings):
        timed = [(c.name, timing) for c in candidates for timing in c.timings if timing.direction == direction]
        first = timed[0][1]
        bars = [_time_bar(name, timing.seconds, "first", timing.speedup) for name, timing in timed[:_MOST_BARS]]
        for name, interval in (("reference", first.reference_seconds), ("torch.compile", first.compiled_seconds)):
            bars += [_time_bar(name, interval, "second")] if interval else []
        if first.roofline:
            least = first.roofline.seconds
            bars.append(Bar("the machine's limit", _seconds(least), least, style="limit"))
        axis = linear_axis([0, *(value for bar in bars for value in (bar.value, bar.high) if value)], _seconds)
        passes = "the forward pass" if direction == FORWARD else "the forward and the backward pass"
        yield Bars(f"Time of {passes}: medians, with {first.confidence:.0%} intervals", axis, bars)


def rooflines(candidates: Sequence[Candidate]) -> Iterator[Plot]:
    """One for each problem. Work without counted FLOPs has only the roof of the memory."""
    timed = [(c.name, t, t.roofline) for c in candidates for t in c.timings if t.roofline and t.seconds.median > 0]
    if timed:
        roofline = timed[0][2]
        alike = [(name, timing) for name, timing, other in timed if other.bytes == roofline.bytes][:_MOST_BARS]
        times = [(name, "first", timing.seconds.median) for name, timing in alike]
        if (reference := alike[0][1].reference_seconds) and reference.median > 0:
            times.append(("reference", "second", reference.median))
        if min(roofline.bytes, roofline.bytes_per_second) > 0:
            has_flops = min(roofline.flops, roofline.flops_per_second or 0) > 0
            yield (_arithmetic_roof if has_flops else _memory_roof)(roofline, times)


def roofline_in_words(timing: Timing) -> str | None:
    if (roofline := timing.roofline) is None:
        return None
    work = f"{_prefixed(roofline.bytes)}B" + f" and {_prefixed(roofline.flops)}FLOP" * bool(roofline.flops)
    share = "" if roofline.share is None else f", and the kernel reaches {roofline.share:.0%} of that limit"
    return f"{timing.direction}: {work}, bound by {roofline.bound}{share}."


def _arithmetic_roof(roofline: Roofline, times: Sequence[tuple[str, str, float]]) -> Plot:
    peak, bandwidth = roofline.flops_per_second or 0, roofline.bytes_per_second
    intensity, ridge = roofline.flops / roofline.bytes, peak / bandwidth
    x = log_axis([intensity / 2, intensity * 2, ridge / 2, ridge * 2])
    rates = [roofline.flops / seconds for _, _, seconds in times]
    y = log_axis([peak * 1.2, x.low * bandwidth, *rates], _prefixed)
    roof = [(x.low, x.low * bandwidth), (ridge, peak), (x.high, peak)]
    name = f"the machine's limits: {_prefixed(bandwidth)}B/s and {_prefixed(peak)}FLOP/s"
    dots = [Dot(who, style, x.at(intensity), y.at(rate)) for (who, style, _), rate in zip(times, rates, strict=True)]
    return Plot("Roofline, in FLOP/s", "FLOP per byte", x, y, [line_through(name, "limit", roof, x, y)], dots)


def _memory_roof(roofline: Roofline, times: Sequence[tuple[str, str, float]]) -> Plot:
    x = log_axis([roofline.bytes / 2, roofline.bytes * 2], _prefixed)
    rates = [roofline.bytes / seconds for _, _, seconds in times]
    y = log_axis([roofline.bytes_per_second * 1.2, *rates], _prefixed)
    roof = [(x.low, roofline.bytes_per_second), (x.high, roofline.bytes_per_second)]
    name = f"the machine's limit: {_prefixed(roofline.bytes_per_second)}B/s"
    dots = [Dot(who, style, x.at(roofline.bytes), y.at(r)) for (who, style, _), r in zip(times, rates, strict=True)]
    return Plot("Roofline, in bytes/s", "bytes moved", x, y, [line_through(name, "limit", roof, x, y)], dots)


def _error_bar(trial: Trial, infinity: float) -> Bar:
    name = trial.input.summary + f", {trial.direction}" * (trial.direction != FORWARD)
    text = ("infinite" if trial.error is None else f"{trial.error:.3g}x") + ", wrong" * (not trial.passed)
    value = infinity if trial.error is None else trial.error
    return Bar(name, text, value, limit=trial.factor, style="first" if trial.passed else "alarm")


def _time_bar(name: str, interval: Interval, style: str, speedup: Interval | None = None) -> Bar:
    text = f"{_seconds(interval.median)} ({_seconds(interval.low)} to {_seconds(interval.high)})"
    text += f", {speedup.median:.2f}x the reference's speed" if speedup else ""
    return Bar(name, text, interval.median, interval.low, interval.high, style=style)


def _seconds(seconds: float) -> str:
    unit, size = next(((u, s) for u, s in (("s", 1.0), ("ms", 1e-3)) if seconds >= s), ("µs", 1e-6))
    return f"{float(f'{seconds / size:.3g}'):g} {unit}" if seconds else "0"


def _prefixed(number: float) -> str:
    prefix, size = next(((prefix, size) for prefix, size in _PREFIXES.items() if number >= size), ("", 1.0))
    return f"{float(f'{number / size:.3g}'):g} {prefix}"
