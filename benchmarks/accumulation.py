"""Indexed writes under torch's deterministic mode and under the pin ordered-accumulation, beside the racy default.

The pin cannot be taken back, so a second process has it. The two take turns, and neither runs while the other does.
"""

import functools
import multiprocessing
import os
import statistics

from timing import ratio, take_turns, timed

ROUNDS = 15
# The table's shape, and the number of indices.
SHAPES = {
    "2^20 scalars into 10": ((10,), 1 << 20),
    "2^20 scalars into 2^20": ((1 << 20,), 1 << 20),
    "2^20 scalars into 2^24": ((1 << 24,), 1 << 20),
    "2^18 rows of 16 into 100,000": ((100_000, 16), 1 << 18),
    "8,192 rows of 768 into 10": ((10, 768), 8192),
    "8,192 rows of 768 into 50,000": ((50_000, 768), 8192),
    "64 scalars into 100": ((100,), 64),
}
OPS = ("backward of x[index]", "index_put_, accumulating", "put_, accumulating", "put_")


@functools.lru_cache(1)
def work_for(op, shape):
    import torch

    size, count = SHAPES[shape]
    torch.manual_seed(0)
    table, index, values = torch.zeros(size), torch.randint(size[0], (count,)), torch.randn(count, *size[1:])
    if op == OPS[0]:
        picked = table.requires_grad_()[index]
        return lambda: torch.autograd.grad(picked, table, values, retain_graph=True)
    if op == OPS[1]:
        return lambda: table.index_put_((index,), values, accumulate=True)
    return lambda: table.put_(index, values, accumulate=op == OPS[2])


def serve(connection, pins):
    import torch

    import samebits

    samebits.pin(pins)
    torch.utils.deterministic.fill_uninitialized_memory = False
    connection.send(torch.get_num_threads())
    for op, shape, deterministic in iter(connection.recv, None):
        torch.use_deterministic_algorithms(deterministic)
        work, calls = work_for(op, shape), 3 if SHAPES[shape][1] > 1000 else 300
        try:
            work()  # wakes the threads and fills the caches
            connection.send(statistics.median(timed(work) for _ in range(calls)))
        except RuntimeError:
            connection.send(None)


def ask(connection, *request):
    connection.send(request)
    return connection.recv()


def main():
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")  # else one process's idle threads spin into the other's turn
    context, ends = multiprocessing.get_context("spawn"), []
    for pins in ([], ["ordered-accumulation"]):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, pins), daemon=True).start()
        ends.append(ours)
    plain, pinned = ends
    print(f"float32, {min(plain.recv(), pinned.recv())} threads. Times over the default's, with quartiles.")
    print(f"{'':58}{'default':>10}  {'deterministic mode':24}pin")
    for op in OPS:
        for shape in (name for name, (size, _) in SHAPES.items() if len(size) == 1 or not op.startswith("put_")):
            contenders = {
                "default": functools.partial(ask, plain, op, shape, False),
                "mode": functools.partial(ask, plain, op, shape, True),
                "pin": functools.partial(ask, pinned, op, shape, False),
            }
            seconds = take_turns(contenders, ROUNDS)
            default = seconds["default"]
            mode = "raises" if None in seconds["mode"] else ratio(seconds["mode"], default)
            time = f"{statistics.median(default) * 1e3:.3g} ms"
            print(f"{op:26}{shape:32}{time:>10}  {mode:24}{ratio(seconds['pin'], default)}", flush=True)
    for end in ends:
        end.send(None)


if __name__ == "__main__":
    main()
