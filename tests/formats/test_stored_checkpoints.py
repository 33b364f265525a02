"""A checkpoint that any release has saved still restores, whole. The samples are never regenerated."""

from pathlib import Path

from forked_ranks import run_ranks

from samebits.checkpoint.verify import verify_checkpoints

SAMPLE = Path(__file__).parent / "1" / "checkpoints"

# The sample was saved after two steps and a half. All numbers are exact in floats, and so the same on any machine.
JOB = """
import numpy, samebits, warnings
from torch.utils.data import DataLoader
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
warnings.simplefilter("error", samebits.CheckpointWarning)

def draw():
    return random.randrange(4) + numpy.random.randint(4) + torch.randint(4, ()).item()

class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.tensor([index, draw()], dtype=torch.float64)

class Job:
    def __init__(self, directory, seed):
        torch.manual_seed(seed + rank), random.seed(seed + rank), numpy.random.seed(seed + rank)
        module = nn.Linear(2, 1, dtype=torch.float64)
        module.weight.data.fill_(seed), module.bias.data.fill_(seed)
        module.register_buffer("seen", torch.zeros(()), persistent=False)
        self.model = DDP(module)
        self.optimizer = torch.optim.SGD(module.parameters(), lr=1, momentum=0.5)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        self.table = distribute_tensor(torch.arange(6.0) + seed, init_device_mesh("cpu", (2,)), [Shard(0)])
        self.noise, self.progress = random.Random(seed), {"draws": [], "best": None}
        self.loader = DataLoader(Noisy(), 1, shuffle=True, num_workers=1, multiprocessing_context="fork")
        self.checkpoints = samebits.Checkpointer(directory, dict(vars(self)))

    def train(self, batches, halves):
        for half, batch in zip(halves, batches):
            self.model(batch * draw()).sum().backward()
            self.model.module.seen += 1
            self.progress["draws"].append(self.noise.randrange(99))
            if half % 2:
                self.optimizer.step(), self.optimizer.zero_grad(), self.schedule.step()
        held = self.model, self.optimizer, self.schedule
        return samebits.fingerprint([[h.state_dict() for h in held], self.table, self.progress, self.model.module.seen])
"""


def test_a_checkpoint_of_format_1(tmp_path):
    source = """
whole = Job(folder, 1)
bits = whole.train(iter(whole.loader), range(8))
resumed = Job(sample, 9)
assert resumed.checkpoints.restore() == 2
assert resumed.train(iter(resumed.loader), range(5, 8)) == bits
"""
    run_ranks(tmp_path, JOB + source, 2, sample=SAMPLE)
    assert verify_checkpoints(str(SAMPLE)).verdict == "healthy"
