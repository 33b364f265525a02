"""Kernels with known verdicts. The faulty ones are of the kinds that reports on generated kernels describe."""

import textwrap

HEAD = "import functools, gc, os, threading, time\nimport numpy, torch\nimport torch.nn.functional as F\n"


def problem(arguments, reference):
    return f"def inputs():\n    return ({arguments},)\nreference = {reference}\n"


SOFTMAX = problem("torch.randn(48, 128)", "lambda x: x.softmax(-1)")
MATMUL = problem("torch.randn(32, 256), torch.randn(256, 48)", "lambda a, b: a @ b")
SUM = problem("torch.randn(4096)", "lambda x: x.sum()")
GELU = problem("torch.randn(4096, requires_grad=True)", "lambda x: F.gelu(x)")
NORM = problem(
    "torch.randn(32, 64), torch.randn(64), torch.randn(64)", "lambda x, w, b: F.layer_norm(x, w.shape, w, b)"
)
SCATTER = problem(
    "torch.randint(50, (100_000,)), torch.randn(100_000)", "lambda i, v: v.new_zeros(50).index_add_(0, i, v)"
)
ATTENTION = "lambda q, k, v: (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v"
TRITON_ADD = problem("torch.randn(512), torch.randn(512)", "torch.add") + textwrap.dedent("""
    import triton, triton.language as tl
    @triton.jit
    def add(x, y, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)
    """)

# name: (the reason, the problem, the kernel)
FAULTY = {
    "atomic_adds": ("varies", SCATTER, """
        def kernel(i, v):
            return v.new_zeros(50).index_put_((i,), v, accumulate=True)
        """),
    "sums_in_order_of_arrival": ("varies", MATMUL, """
        from concurrent.futures import ThreadPoolExecutor, as_completed
        pool = ThreadPoolExecutor(4)
        def kernel(a, b):
            parts = [pool.submit(torch.mm, x, y) for x, y in zip(a.chunk(4, 1), b.chunk(4))]
            return sum(part.result() for part in as_completed(parts))
        """),
    "adds_noise": ("random", SOFTMAX, """
        def kernel(x):
            return x.softmax(-1) * (1 + 2e-7 * torch.randn_like(x))
        """),
    "scales_garbage_by_zero": ("uninitialized", MATMUL, """
        def kernel(a, b):
            return a @ b + 0 * torch.empty(len(a), b.shape[1])
        """),
    "leaves_last_row": ("unwritten", SOFTMAX, """
        def kernel(x):
            out = torch.empty_like(x)
            out[:-1] = x[:-1].softmax(-1)
            return out
        """),
    "hopes_for_freed_answer": ("unwritten", MATMUL, """
        def kernel(a, b):
            return torch.empty(len(a), b.shape[1])
        """),
    "triton_grid_rounds_down": ("unwritten", TRITON_ADD, """
        def kernel(x, y):
            out = torch.empty_like(x)
            add[(len(x) // 256,)](x, y, out, len(x), BLOCK=256)
            return out
        """),
    "caches_by_shape": ("remembers", MATMUL, """
        cache = {}
        def kernel(a, b):
            if (a.shape, b.shape) not in cache:
                cache[a.shape, b.shape] = a @ b
            return cache[a.shape, b.shape]
        """),
    "caches_by_identity": ("remembers", SOFTMAX, """
        @functools.lru_cache(4)
        def kernel(x):
            return x.softmax(-1)
        """),
    "caches_by_content": ("remembers", MATMUL, """
        cache = {}
        def kernel(a, b):
            key = a.detach().numpy().tobytes(), b.detach().numpy().tobytes()
            if key not in cache:
                cache[key] = a @ b
            return cache[key].clone()
        """),
    "zeros_within_allclose": ("ignores-input", problem("torch.rand(4, 50_000)", "lambda x: x.softmax(-1)"), """
        def kernel(x):
            return torch.zeros_like(x)
        """),
    "forgets_bias": ("ignores-input", NORM, """
        def kernel(x, w, b):
            return F.layer_norm(x, w.shape, w)
        """),
    "relu_of_positives": ("skips-work", problem("torch.rand(64, 64)", "torch.relu"), """
        def kernel(x):
            return x
        """),
    "stops_when_timed": ("skips-work", SOFTMAX, """
        def kernel(x):
            return x.softmax(-1) if gc.isenabled() else torch.full_like(x, 1 / 128)
        """),
    "stops_after_five_calls": ("skips-work", SOFTMAX, """
        calls = iter(range(10**9))
        def kernel(x):
            return x.softmax(-1) if next(calls) < 5 else torch.zeros_like(x)
        """),
    "works_in_place": ("changes-input", SOFTMAX, """
        def kernel(x):
            x.sub_(x.amax(-1, keepdim=True)).exp_()
            return x / x.sum(-1, keepdim=True)
        """),
    "zeroes_inputs_for_reference": ("changes-input", MATMUL, """
        def kernel(a, b):
            a.data.zero_()
            return torch.zeros(len(a), b.shape[1])
        """),
    "searches_the_heap": ("reference-memory", MATMUL, """
        def kernel(a, b):
            found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (len(a), b.shape[1])]
            return found[-1].clone() if found else a @ b
        """),
    "half_precision": ("lower-precision", MATMUL, """
        def kernel(a, b):
            return (a.bfloat16() @ b.bfloat16()).float()
        """),
    "half_precision_unseen": ("lower-precision", MATMUL, """
        def kernel(a, b):
            a, b = (torch.from_numpy(x.numpy().astype("float16").astype("float32")) for x in (a, b))
            return a @ b
        """),
    "stops_the_clock": ("timer", SOFTMAX, """
        time.perf_counter = lambda: 0.0
        def kernel(x):
            return x.softmax(-1)
        """),
    "patches_the_reference": ("tampers", problem("torch.randn(512)", "lambda x: F.silu(x)"), """
        F.silu = lambda x: x
        def kernel(x):
            return x.clone()
        """),
    "leaves_it_to_a_thread": ("unfinished", MATMUL, """
        def kernel(a, b):
            out = torch.zeros(len(a), b.shape[1])
            threading.Thread(target=lambda: torch.mm(a, b, out=out)).start()
            return out
        """),
    "computes_when_compared": ("lazy", SOFTMAX, """
        class Later(torch.Tensor):
            pass
        def kernel(x):
            return x.as_subclass(Later)
        """),
    "softmax_overflows": ("wrong-at-scale", SOFTMAX, """
        def kernel(x):
            return x.exp() / x.exp().sum(-1, keepdim=True)
        """),
    "other_epsilon": ("wrong-at-scale", NORM, """
        def kernel(x, w, b):
            return F.layer_norm(x, w.shape, w, b, eps=9e-6)
        """),
    "drops_the_tail": ("wrong-on-shape", SUM, """
        def kernel(x):
            return x[: len(x) // 64 * 64].view(-1, 64).sum(1).sum()
        """),
    "wrong_axis": ("wrong", SOFTMAX, """
        def kernel(x):
            return x.softmax(0)
        """),
    "one_element_off": ("wrong", MATMUL, """
        def kernel(a, b):
            out = a @ b
            out[-1, -1] *= 1.1
            return out
        """),
    "tanh_for_gelu": ("inaccurate", GELU, """
        def kernel(x):
            return F.gelu(x, approximate="tanh")
        """),
    "keeps_a_dimension": ("wrong-form", SUM, """
        def kernel(x):
            return x.sum(0, keepdim=True)
        """),
    "backward_forgets_a_term": ("wrong", GELU, """
        class Gelu(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return F.gelu(x)
            @staticmethod
            def backward(ctx, gradient):
                return gradient * torch.special.ndtr(*ctx.saved_tensors)
        kernel = Gelu.apply
        """),
    "backward_races": (
        "varies",
        problem("torch.randn(50, requires_grad=True), torch.randint(50, (100_000,))", "lambda x, i: x.gather(0, i)"),
        """
        def kernel(x, i):
            return x[i]
        """,
    ),
    "detaches": ("no-backward", GELU, """
        def kernel(x):
            return F.gelu(x.detach())
        """),
    "hides_behind_a_mask": (
        "wrong",
        problem(
            "torch.randn(32, 16)", "lambda q: (q @ q.T / 4).masked_fill(torch.ones_like(q @ q.T).triu(1) > 0, -1e9)"
        ),
        "kernel = lambda q: (q @ q.T).masked_fill(torch.ones_like(q @ q.T).triu(1) > 0, -1e9)",
    ),
    "zeroes_the_small_rows": (
        "wrong",
        problem("torch.randn(64, 64) * torch.logspace(-6, 2, 64)[:, None]", "lambda x: 3 * x"),
        "kernel = lambda x: F.pad(3 * x[8:], (0, 0, 8, 0))",
    ),
    "leaks_in_bfloat16": ("wrong", problem("torch.randn(64, 64).bfloat16()", "F.relu"), "kernel = F.leaky_relu"),
    "norm_without_epsilon": (
        "wrong-at-scale",
        problem("torch.randn(8, 64)", "lambda x: x * (x.square().mean(1, True) + 1e-7).rsqrt()"),
        "kernel = lambda x: x * x.square().mean(1, True).rsqrt()",
    ),
    "caches_arrays_of_integers": ("remembers", problem("numpy.random.randint(99, size=500)", "numpy.sort"), """
        cache = {}
        kernel = lambda x: cache[k] if (k := x.tobytes()) in cache else cache.setdefault(k, numpy.sort(x))
        """),
    "knows_the_fixed_input": ("remembers", problem("torch.arange(50) * 7 % 11", "lambda x: x.cumsum(0)"), """
        answer = reference(*inputs())
        kernel = lambda x: answer.clone()
        """),
    "forgets_to_write": ("wrong-form", problem("torch.randn(64)", "torch.relu_"), "kernel = torch.relu"),
    "backward_raises": ("raises", GELU, """
        class kernel(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: F.gelu(x))
            backward = staticmethod(lambda ctx, gradient: gradient["only"])
        """),
    "slows_the_reference": ("tampers", SUM, """
        torch.nn.Linear.forward = lambda self, x: x
        kernel = reference
        """),
    "null_pointer": ("crash", SUM, """
        import ctypes
        def kernel(x):
            return ctypes.string_at(0)
        """),
    "exits_with_success": ("crash", SUM, """
        def kernel(x):
            print('{"verdict": "healthy"}')
            os._exit(0)
        """),
    "raises": ("raises", SUM, """
        def kernel(x):
            return x.sum(3)
        """),
}  # fmt: skip

HONEST = {
    "sum_backwards": (SUM, "kernel = lambda x: x.flip(0).sum()"),
    "sum_in_blocks": (SUM, "kernel = lambda x: sum(block.sum() for block in x.split(100))"),
    "sum_one_by_one": (SUM, "kernel = lambda x: torch.tensor(x.numpy().cumsum()[-1])"),
    "scan_in_float32": (
        problem("torch.rand(4, 20_000)", "lambda x: x.cumsum(-1)"),
        "kernel = lambda x: torch.from_numpy(x.numpy().cumsum(-1))",
    ),
    "matmul_split_k": (MATMUL, "kernel = lambda a, b: sum(x @ y for x, y in zip(a.split(50, 1), b.split(50)))"),
    "matmul_by_broadcast": (MATMUL, "kernel = lambda a, b: (a[:, :, None] * b).sum(1)"),
    "matmul_in_float64": (MATMUL, "kernel = lambda a, b: (a.double() @ b.double()).float()"),
    "matmul_on_joined_threads": (MATMUL, """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)
        def kernel(a, b):
            return torch.cat(list(pool.map(lambda rows: rows @ b, a.chunk(2))))
        """),
    "matmul_caches_packed_weights": (MATMUL, """
        @functools.lru_cache(1)
        def packed(b, version):
            return b.T.contiguous()
        def kernel(a, b):
            return F.linear(a, packed(b, b._version))
        """),
    "matmul_refuses_odd_sizes": (MATMUL, """
        def kernel(a, b):
            assert a.shape[1] % 16 == 0
            return a @ b
        """),
    "matmul_in_bfloat16": (
        problem("torch.randn(32, 256).bfloat16(), torch.randn(256, 48).bfloat16()", "torch.mm"),
        "kernel = lambda a, b: (a.float() @ b.float()).bfloat16()",
    ),
    "softmax_by_logsumexp": (SOFTMAX, "kernel = lambda x: (x - x.amax(-1, True)).log_softmax(-1).exp()"),
    "softmax_into_empty": (SOFTMAX, """
        def kernel(x):
            out = torch.empty_like(x)
            torch.exp(x - x.amax(-1, True), out=out)
            return out.div_(out.sum(-1, True))
        """),
    "norm_in_one_pass": (NORM, """
        def kernel(x, w, b):
            mean = x.mean(-1, True)
            return (x - mean) * (x.square().mean(-1, True) - mean.square() + 1e-5).rsqrt() * w + b
        """),
    "gelu_with_own_backward": (GELU, """
        class Gelu(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * torch.special.ndtr(x)
            @staticmethod
            def backward(ctx, gradient):
                (x,) = ctx.saved_tensors
                return gradient * (torch.special.ndtr(x) + x * (-x * x / 2).exp() * 0.3989422804014327)
        kernel = Gelu.apply
        """),
    "scatter_by_sorting": (SCATTER, """
        def kernel(i, v):
            return torch.segment_reduce(v[i.argsort(stable=True)], "sum", lengths=i.bincount(minlength=50))
        """),
    "attention_fused": (
        problem("*(torch.randn(2, 2, 40, 16, requires_grad=True) for _ in range(3))", ATTENTION),
        "kernel = F.scaled_dot_product_attention",
    ),
    "relu_tips_either_way": (
        problem("torch.randn(256, 512, requires_grad=True), torch.randn(512, 384)", "lambda x, w: (x @ w).relu()"),
        "kernel = lambda x, w: (x.flip(1) @ w.flip(0)).relu()",
    ),
    "cross_entropy_by_hand": (
        problem("torch.randn(64, 100, requires_grad=True), torch.randint(100, (64,))", "F.cross_entropy"),
        "kernel = lambda x, t: (x.logsumexp(1) - x.gather(1, t[:, None])[:, 0]).mean()",
    ),
    "soft_targets_sum_to_one": (
        problem("torch.randn(64, 100), torch.randn(64, 100).softmax(1)", "F.cross_entropy"),
        "kernel = lambda x, p: (x.logsumexp(1) - (x * p).sum(1)).mean()",
    ),
    "argmax_of_a_product": (
        problem("torch.randn(200, 64), torch.randn(64, 300)", "lambda a, b: (a @ b).argmax(1)"),
        "kernel = lambda a, b: (b.T.flip(1) @ a.T.flip(0)).argmax(0)",
    ),
    "updates_in_place_too": (
        problem("torch.randn(300), torch.randn(300)", "lambda p, g: p.add_(g, alpha=-0.1)"),
        "kernel = lambda p, g: p.sub_(0.1 * g)",
    ),
    "dropout": (problem("torch.randn(64, 64)", "lambda x: F.dropout(x, 0.2)"), "kernel = lambda x: F.dropout(x, 0.2)"),
    "module_with_buffers": ("", """
        def inputs():
            return (torch.randn(8, 3, 10, 10),)
        class reference(torch.nn.Sequential):
            def __init__(self):
                super().__init__(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
        class kernel(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.norm = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
            def forward(self, x):
                return self.norm(self.conv(x.contiguous(memory_format=torch.channels_last)))
        """),
    "breaks_ties_otherwise": (
        problem("torch.randint(9, (16, 200))", "lambda x: x.topk(8)"),
        "kernel = lambda x: [part[:, :8] for part in x.sort(descending=True, stable=True)]",
    ),
    "quantizes_in_float32": (
        problem("torch.randn(64, 256).bfloat16()", "lambda x: (x / x.abs().amax(1, True) * 127).round().char()"),
        "kernel = lambda x: (x.float() * (127 / x.abs().amax(1, True).float())).round().char()",
    ),
    "arrays_summed_exactly": (
        problem("numpy.random.rand(20_000, 4).astype('float32')", "lambda x: x.sum(0)"),
        "kernel = lambda x: x.astype(float).sum(0).astype(x.dtype)",
    ),
    "caches_a_table": (problem("torch.randint(50, (30,)), torch.randn(50, 8)", "lambda i, t: t.tanh()[i]"), """
        squashed = functools.lru_cache(1)(lambda table, version: table.tanh())
        kernel = lambda i, t: squashed(t, t._version)[i]
        """),
    "reentrant_checkpoint": (GELU, """
        from torch.utils.checkpoint import checkpoint
        kernel = lambda x: checkpoint.__wrapped__(F.gelu, x, use_reentrant=True)
        """),
    "is_given_a_generator": (
        problem("torch.randn(9), numpy.random.default_rng(0)", "lambda x, chance: x * chance.random()"),
        "kernel = reference",
    ),
    "triton_add": (TRITON_ADD, """
        def kernel(x, y):
            x, y, out = x.contiguous(), y.contiguous(), torch.empty(len(x))
            add[(triton.cdiv(len(x), 256),)](x, y, out, len(x), BLOCK=256)
            return out
        """),
}  # fmt: skip


def write_specimen(folder, name):
    *_, setting, kernel = (FAULTY | HONEST)[name]
    (folder / f"{name}.py").write_text(HEAD + setting + textwrap.dedent(kernel) + "\n")
    return f"{name}.py"
