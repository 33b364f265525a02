"""Shared by the benchmarks: contenders take turns, and each figure is a median of ratios within a turn."""

import functools
import random
import statistics
import time


def timed(work, *arguments, **keywords):
    start = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - start


def take_turns(contenders, rounds, warm_up=2):
    """What each contender returns in each round, in an order that changes from round to round."""
    results = {name: [] for name in contenders}
    order = random.Random(0)
    for turn in range(warm_up + rounds):
        for name in order.sample(list(contenders), len(contenders)):
            result = contenders[name]()
            if turn >= warm_up:
                results[name].append(result)
    return results


def interleave(contenders, rounds, warm_up=2):
    """Seconds for each contender in each round."""
    return take_turns({name: functools.partial(timed, work) for name, work in contenders.items()}, rounds, warm_up)


def ratio(numerators, denominators):
    """The median ratio, with its quartiles."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(numerators, denominators, strict=True)], n=4)
    return f"{median:.2f}x ({low:.2f} to {high:.2f})"


def row(measure, result, target=""):
    print(f"{measure:<58} {result:<30} {target}".rstrip(), flush=True)
