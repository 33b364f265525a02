"""The catalogue of pins. docs/reference/pins.md is generated from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .errors import UsageError

PINS_VARIABLE = "SAMEBITS_PINS"
SEED_VARIABLE = "SAMEBITS_SEED"
ALL = "all"


@dataclass(frozen=True)
class Pin:
    name: str
    cause: str  # of a finding that it cures
    removes: str
    applied: str
    cost: str
    lasting_fix: str
    environment: Mapping[str, str] = field(default_factory=dict)
    on_gpu: bool = False  # it changes nothing on a CPU
    caution: str | None = None  # how it can harm a real job; such a pin is not part of `all`


_SEEDING = (
    "Seeds {globally} at the start, and supplies the seed wherever {privately} would take one from the system. "
    "Seeds that the program sets are left alone."
)
_CATALOGUE = (
    Pin(
        "seed-torch",
        "rng-torch",
        "torch generators that are unseeded, seeded late, or reseeded from entropy",
        _SEEDING.format(globally="torch on every device", privately="`torch.seed()` or `Generator.seed()`"),
        "None.",
        "Call torch.manual_seed(seed) before the first draw, and give each private generator manual_seed(seed), "
        "not seed().",
    ),
    Pin(
        "seed-numpy",
        "rng-numpy",
        "NumPy generators that are unseeded, seeded late, or reseeded from entropy",
        _SEEDING.format(globally="`numpy.random`", privately="`default_rng()`, `RandomState()` or `seed()`"),
        "None.",
        "Call np.random.seed(seed + rank) before the first draw, and pass a seed to every default_rng() and "
        "RandomState().",
    ),
    Pin(
        "seed-python",
        "rng-python",
        "Python generators that are unseeded, seeded late, or reseeded from entropy, as after a fork",
        _SEEDING.format(globally="`random`", privately="`Random()`, `seed()` or a fork"),
        "None.",
        "Call random.seed(seed + rank) before the first draw, also in each forked worker, and pass a seed to every "
        "Random().",
    ),
    Pin(
        "clock-seeds",
        "clock",
        "seeds that are made from the clock or the process id",
        "Where the source of your file shows that such a reading goes only into a seed, it gives a repeatable value, "
        "another for each reading and process. Other readings stay real.",
        "None.",
        "Make the seed from a fixed number and the rank. In a loader's worker, use torch.initial_seed() % 2**32.",
    ),
    Pin(
        "hash-seed",
        "hash-order",
        "the order of sets of strings, and `hash()` of strings and bytes",
        "Sets `PYTHONHASHSEED` before Python starts, unless you have set it to a number.",
        "None.",
        "Sort the set, or use dict.fromkeys(). In place of hash(), use zlib.crc32() or hashlib.",
    ),
    Pin(
        "object-order",
        "hash-order",
        "the order of sets of tensors and modules, which follows their addresses",
        "Hashes those objects by the order in which they were first hashed.",
        "A fraction of a microsecond for each hash.",
        "Keep the objects in a list, or remove duplicates with dict.fromkeys(), which keeps their order.",
    ),
    Pin(
        "file-order",
        "file-order",
        "the order of directory listings",
        "Sorts `os.listdir` and `os.scandir`, and so `glob`, `os.walk` and `pathlib`.",
        "A directory is read whole before its first entry is given.",
        "Put sorted() around the listing.",
    ),
    Pin(
        "arrival-order",
        "data-order",
        "results that are taken in the order in which workers finish",
        "Makes `DataLoader(in_order=False)`, `Pool.imap_unordered` and `as_completed` deliver in the order of "
        "submission. `as_completed` gives that up, with a warning, once a task has held back others for 60 s.",
        "A slow task holds up those behind it.",
        "Take results in the order of submission: in_order=True, imap() or executor.map().",
    ),
    Pin(
        "thread-generators",
        "threads",
        "threads that share the global generator of torch (on the CPU), NumPy or Python",
        "Gives each thread, and each task of a `ThreadPoolExecutor`, generators of its own, derived from the global "
        "ones as they were when it was started. Draws in threads therefore change even in a seeded program, and "
        "seeding or saving a global generator in a thread acts on that thread's own.",
        "Some microseconds for each draw, and for each torch op in such a thread.",
        "Give each thread or task a seeded generator of its own, such as np.random.default_rng([seed, index]).",
    ),
    Pin(
        "thread-count",
        "threads",
        "a thread count that changes while the program runs",
        "Keeps the first count that the program gives `torch.set_num_threads`. Sets `OMP_DYNAMIC=FALSE`.",
        "Whatever a changing count had gained.",
        "Call torch.set_num_threads() once, with a constant.",
        {"OMP_DYNAMIC": "FALSE"},
    ),
    Pin(
        "zero-memory",
        "uninitialized-memory",
        "what fresh memory holds before it is written",
        "Has glibc fill allocations with zeros, and fills the results of `numpy.empty` and, on a GPU, `torch.empty` "
        "and their like.",
        "A pass over each allocation and each release. Memory that is never used is committed too.",
        "Write every element before it is read, or allocate with torch.zeros or np.zeros.",
        {"MALLOC_PERTURB_": "255"},
    ),
    Pin(
        "deterministic-algorithms",
        "kernel",
        "races in torch's own kernels",
        "`torch.use_deterministic_algorithms(True, warn_only=True)`, without its memory fill. The program cannot "
        "switch it off. Other libraries' kernels ignore it.",
        "Some ops become several times slower.",
        "Call torch.use_deterministic_algorithms(True) at the start.",
    ),
    Pin(
        "cudnn",
        "kernel",
        "cuDNN's racing algorithms, and its choice of algorithm by timing",
        "Holds `cudnn.deterministic` at True and `cudnn.benchmark` at False.",
        "Slower convolutions.",
        "Set torch.backends.cudnn.deterministic = True and torch.backends.cudnn.benchmark = False.",
        on_gpu=True,
    ),
    Pin(
        "cublas-workspace",
        "kernel",
        "cuBLAS results that depend on which streams are active",
        "Sets `CUBLAS_WORKSPACE_CONFIG=:4096:8`.",
        "Some GPU memory.",
        "Export CUBLAS_WORKSPACE_CONFIG=:4096:8 in the job's environment.",
        {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        on_gpu=True,
    ),
    Pin(
        "nccl-ring",
        "collective",
        "NCCL's choice of algorithm, but not the ring's order between allocations",
        "Sets `NCCL_ALGO=Ring`.",
        "Slower collectives, most of all on many nodes.",
        "Export NCCL_ALGO=Ring in the job's environment.",
        {"NCCL_ALGO": "Ring"},
        on_gpu=True,
    ),
    Pin(
        "extension-kernels",
        "kernel",
        "races in the kernels of Transformer Engine and Mamba",
        "Sets `NVTE_ALLOW_NONDETERMINISTIC_ALGO=0`, `MAMBA_DETERMINISTIC=1` and `CAUSAL_CONV1D_DETERMINISTIC=1`.",
        "A slower backward pass.",
        "Export NVTE_ALLOW_NONDETERMINISTIC_ALGO=0, MAMBA_DETERMINISTIC=1 and CAUSAL_CONV1D_DETERMINISTIC=1.",
        {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "MAMBA_DETERMINISTIC": "1", "CAUSAL_CONV1D_DETERMINISTIC": "1"},
        on_gpu=True,
    ),
    Pin(
        "autotuning",
        "kernel",
        "kernels that Inductor or Triton choose by timing them",
        "Sets `TORCHINDUCTOR_DETERMINISTIC=1` and `TRITON_CACHE_AUTOTUNING=1`. Machines must share `TRITON_CACHE_DIR`.",
        "A slower kernel may be chosen.",
        "Export TORCHINDUCTOR_DETERMINISTIC=1 and TRITON_CACHE_AUTOTUNING=1, and share TRITON_CACHE_DIR.",
        {"TORCHINDUCTOR_DETERMINISTIC": "1", "TRITON_CACHE_AUTOTUNING": "1"},
    ),
    Pin(
        "entropy",
        "rng-python",
        "`os.urandom`, `secrets`, `SystemRandom` and `uuid4` in your own code",
        "Gives your own calls repeatable bytes. Libraries still get real ones.",
        "None.",
        "Use a seeded generator, such as random.Random(seed), for anything that reaches training.",
        caution="tokens and unique ids that your code makes are the same in every run",
    ),
    Pin(
        "clock",
        "clock",
        "every reading of the clock in your own code",
        "Gives your own calls of `time` and `datetime.now` a clock that advances by 1/1024 s for each reading, and by "
        "each `sleep`. Libraries still get the real one.",
        "None.",
        "Base this on the step number, not on time.",
        caution="times that your code logs are wrong, and its time limits and timed checkpoints do not come",
    ),
    Pin(
        "process-id",
        "clock",
        "the process id in your own code",
        "Gives your own calls of `os.getpid` and `os.getppid` a repeatable number that no real process can have.",
        "None.",
        "Use the rank or the worker's number in place of the process id.",
        caution="your code cannot signal or inspect its own process, and jobs share files that are named by the id",
    ),
    Pin(
        "one-worker",
        "data-order",
        "which worker takes which task, and which ends first",
        "Gives one worker to each pool of `concurrent.futures` or `multiprocessing` that your own code makes. Waits "
        "up to 2 s for each thread or process that your own code starts to end.",
        "The pool's parallelism.",
        "Make each task independent of its worker: seed it by its index, and take results in the order of submission.",
        caution="tasks that wait for each other hang",
    ),
    Pin(
        "ordered-accumulation",
        "kernel",
        "races between writes to one index, in `index_put_`, `put_` and the backward passes of `x[index]` and `take`",
        "Replaces those kernels with [ones that write in the order of the indices](#indexed-writes), also in parallel.",
        "Some microseconds for each indexed write. Large ones mostly become faster.",
        'Call samebits.pin("ordered-accumulation") at the start, or remove the repeated indices.',
        caution="every indexed write passes through Python, and Inductor does not fuse it",
    ),
    Pin(
        "one-thread",
        "threads",
        "races between the threads of a CPU kernel, and any dependence on their number",
        "Holds torch at one thread. Sets `OMP_NUM_THREADS`, `MKL_NUM_THREADS` and `OPENBLAS_NUM_THREADS` to 1.",
        "The parallelism of every CPU op.",
        "Call torch.set_num_threads(1), at least around this op.",
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        caution="CPU ops use one core",
    ),
    Pin(
        "instance-order",
        "hash-order",
        "the order of sets of instances of your own classes, which follows their addresses",
        "Gives each of your classes that has no hash and no decorator one like that of `object-order`.",
        "About a microsecond for each hash.",
        "Keep the objects in a list, or remove duplicates with dict.fromkeys(), which keeps their order.",
        caution="a class that cloudpickle or dill saves by value loads only under samebits",
    ),
    Pin(
        "addresses",
        "hash-order",
        "`id()`, and the order of sets of functions, classes and any other objects",
        "Switches off Linux's address randomisation for the job, and pins the hash seed. The addresses then repeat "
        "as long as the program allocates alike.",
        "None.",
        "Do not order or seed by address: keep the objects in a list, or sort them by name.",
        caution="it removes a defence against exploits, and some containers refuse it",
    ),
    Pin(
        "strict-algorithms",
        "kernel",
        "also the races that torch only warns of with `deterministic-algorithms`, as in attention's backward pass",
        "`torch.use_deterministic_algorithms(True)`, without its memory fill.",
        "Some ops become several times slower.",
        "Call torch.use_deterministic_algorithms(True) at the start, without warn_only.",
        {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        on_gpu=True,
        caution="an op that has no deterministic form raises an error",
    ),
    Pin(
        "nan-memory",
        "uninitialized-memory",
        "what torch's fresh tensors hold, on any device",
        "`deterministic-algorithms` with torch's `fill_uninitialized_memory`, which fills with NaN.",
        "About 15% of a step, as reported for Megatron.",
        "Write every element before it is read, or allocate with torch.zeros.",
        caution="a read of fresh memory turns the run to NaN",
    ),
)
PINS = {pin.name: pin for pin in _CATALOGUE}
SAFE_PINS = tuple(pin.name for pin in _CATALOGUE if pin.caution is None)


def parse_pins(given: str | Iterable[str]) -> tuple[str, ...]:
    """Names with commas between them, or `all`, in the catalogue's order."""
    words = {word.strip() for text in ([given] if isinstance(given, str) else given) for word in str(text).split(",")}
    if unknown := sorted(words - {*PINS, ALL, ""}):
        import difflib

        guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(unknown[0][:80], PINS, 1))
        raise UsageError(f"there is no pin {unknown[0][:80]!r}.{guess} The pins are {ALL}, {', '.join(PINS)}.")
    return in_order({*words, *SAFE_PINS} if ALL in words else words)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    wanted = set(names)
    return tuple(name for name in PINS if name in wanted)


def fixes_hash_seed(names: Iterable[str]) -> bool:
    return not {"hash-seed", "addresses"}.isdisjoint(names)


def pinned_variables(names: Iterable[str], base: Mapping[str, str], seed: int = 0) -> dict[str, str]:
    """What to add to the environment `base`, for a Python that starts in it to be pinned."""
    names = in_order([*names, *base.get(PINS_VARIABLE, "").split(",")])
    variables = {key: value for name in names for key, value in PINS[name].environment.items()}
    if fixes_hash_seed(names) and not base.get("PYTHONHASHSEED", "").isdecimal():
        variables["PYTHONHASHSEED"] = "0"
    return {**variables, PINS_VARIABLE: ",".join(names), SEED_VARIABLE: str(seed)} if names else {}
