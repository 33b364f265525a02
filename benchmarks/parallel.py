"""InvariantDataParallel beside DistributedDataParallel with the same accumulation, on gloo.

Bytes are counted by the kernel, on each rank's sockets. Buffers are counted among the live tensors. It needs Linux.
"""

import contextlib
import copy
import gc
import os
import socket
import statistics
import struct
import sys
import tempfile

import torch
import torch.distributed as dist
from timing import ratio, row, take_turns, timed
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from trainee import GPT, SIZES

import samebits
from samebits.parallel.schedule import AUDIT_EVERY

ROUNDS = 21
TRAFFIC = {
    2: (2, 8, 7),
    4: (4, 16, 6, 2),
    8: (8, 32),
    3: (3, 6, 8, 32),
    5: (8, 32),
    6: (6, 32),
}  # microbatches, by ranks
BYTES_ACKED = 120  # its offset in struct tcp_info


def say(*cells):
    if dist.get_rank() == 0:
        row(*cells)


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Trainer:
    def __init__(self, model, loss_of):
        self.model, self.loss_of, self.steps = copy.deepcopy(model), loss_of, 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self):
        self.optimizer.zero_grad()
        self.accumulate()
        self.optimizer.step()
        self.steps += 1

    def seconds(self):
        dist.barrier()
        return max(of_all_ranks(timed(self.step)))


class Stock(Trainer):
    def __init__(self, model, loss_of, microbatches):
        super().__init__(model, loss_of)
        self.wrapper, self.share = DistributedDataParallel(self.model), max(microbatches // dist.get_world_size(), 1)

    def accumulate(self):
        for left in reversed(range(self.share)):
            with self.wrapper.no_sync() if left else contextlib.nullcontext():
                (self.loss_of(self.wrapper) / self.share).backward()


class Invariant(Trainer):
    def __init__(self, model, loss_of, microbatches, audit_every=0):
        super().__init__(model, loss_of)
        self.parallel = samebits.InvariantDataParallel(self.model, microbatches, audit_every=audit_every)

    def accumulate(self):
        for _ in self.parallel.microbatches(self.steps):
            loss = self.loss_of(self.model)
            loss.backward()
            self.parallel.log(loss=loss)


def gpt(size, batch=None):
    config = SIZES[size]

    def loss_of(model):
        tokens = torch.randint(config["words"], (batch or config["batch"], config["length"] + 1))
        return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return GPT(**config), loss_of


def measure_time():
    for size, batch, microbatches in (("10M", 8, 8), ("10M", 8, 2), ("10M", 1, 8), ("10M", 1, 2), ("tiny", 4, 8)):
        job = *gpt(size, batch), microbatches
        trainers = {"DDP": Stock(*job), "ours": Invariant(*job), "audited": Invariant(*job, audit_every=1)}
        seconds = take_turns({name: trainer.seconds for name, trainer in trainers.items()}, ROUNDS)
        ours, stock = (1000 * statistics.median(seconds[name]) for name in ("ours", "DDP"))
        say(f"{size} GPT, {microbatches} microbatches of {batch}", f"{ours:,.0f} ms, DDP {stock:,.0f} ms")
        say("  Step time / DDP's", ratio(seconds["ours"], seconds["DDP"]), "at most 1.10x" * (size == "10M"))
        extra = statistics.median(a / b - 1 for a, b in zip(seconds["audited"], seconds["ours"], strict=True))
        say(f"  An audit, spread over {AUDIT_EVERY} steps", f"{extra / AUDIT_EVERY:.2%}", "at most 1%")


def bytes_sent():
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, BYTES_ACKED)[0]
    return total


def bytes_in_a_step(trainer):
    trainer.step(), trainer.step()
    dist.barrier()
    before = bytes_sent()
    trainer.step()
    dist.barrier()
    return of_all_ranks(bytes_sent() - before)


def measure_traffic():
    ranks, job = dist.get_world_size(), (gpt("10M")[0], lambda model: model(torch.zeros(1, 2, dtype=int)).sum())
    ring = statistics.mean(bytes_in_a_step(Stock(*job, ranks)))
    for microbatches in TRAFFIC[ranks]:
        sent = bytes_in_a_step(Invariant(*job, microbatches))
        result = f"{max(sent) / ring:.3f}x at most, {statistics.mean(sent) / ring:.3f}x mean"
        target = "at most 1.1x" * (ranks.bit_count() == microbatches.bit_count() == 1)
        say(f"Bytes a rank sends / DDP's: {ranks} ranks, {microbatches} microbatches", result, target)


def live_bytes():
    gc.collect()
    storages = (found.untyped_storage() for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_buffers():
    model = gpt("10M")[0]
    size = sum(weight.nbytes for weight in model.parameters())
    for share in (1, 2, 4, 8, 16, 64, 256):
        before = live_bytes()
        parallel = samebits.InvariantDataParallel(model, share * dist.get_world_size())
        for step in range(2):
            for _ in parallel.microbatches(step):
                sum(weight.sum() for weight in model.parameters()).backward()
            model.zero_grad()
        say(f"Copies of the gradients kept, {share} microbatches a rank", f"{(live_bytes() - before) / size:.1f}")
        del parallel


def as_rank(rank, ranks, store, measure):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    measure()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    measures = {"time": (measure_time, [2]), "traffic": (measure_traffic, TRAFFIC), "buffers": (measure_buffers, [2])}
    for measure, sizes in map(measures.get, sys.argv[1:] or measures):
        for ranks in sizes:
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(as_rank, (ranks, f"{folder}/store", measure), ranks)
