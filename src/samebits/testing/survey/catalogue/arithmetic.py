"""Reductions, scans, sorting and elementwise functions."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..entries import batch, index, op, real, rows

_ALL = real(1 << 17 | 3)
_ROWS = rows(33, 4099)
_LONG_ROWS = rows(3, 70_001)  # one alone is split between threads
_SHORT_ROWS = rows(65, 515)
_TIED_ROWS = _SHORT_ROWS.then(lambda x: (x * 4).round())
_POSITIVE = _ROWS.then(lambda x: x.abs() + 0.1)
_NEAR_ONE = _ROWS.then(lambda x: 1 + x / 100)
_ACTIVATIONS = ("relu", "gelu", "silu", "mish", "elu", "softplus", "hardswish", "logsigmoid")

GROUPS = {
    "reductions": (
        *(op(name, getattr(torch, name), _ALL) for name in ("sum", "mean", "nansum", "var", "std", "max")),
        op("sum(bfloat16)", torch.sum, _ALL.then(Tensor.bfloat16)),
        op("sum(dim=0)", partial(torch.sum, dim=0), real(40_001, 5)),
        op("prod", torch.prod, _ALL.then(lambda x: 1 + x / 1000)),
        op("vector_norm", torch.linalg.vector_norm, _ALL),
        op("dist", torch.dist, _ALL, _ALL),
        *(
            op(f"{name}(dim=1)", partial(getattr(torch, name), dim=1), _LONG_ROWS)
            for name in ("sum", "mean", "var", "logsumexp", "amax")
        ),
        op("vector_norm(dim=1)", partial(torch.linalg.vector_norm, dim=1), _LONG_ROWS),
        op("prod(dim=1)", partial(torch.prod, dim=1), _NEAR_ONE),
        op("argmax", torch.argmax, _ALL.then(lambda x: x.clamp(max=2)), backward=False),
        op("expand", lambda x: x.expand(40_001, 5).clone(), real(5)),
        op("softmax", partial(torch.softmax, dim=1), _ROWS),
        op("softmax(dim=0)", partial(torch.softmax, dim=0), real(515, 257)),
        op("log_softmax", partial(torch.log_softmax, dim=1), _ROWS),
        op("cosine_similarity", F.cosine_similarity, _ROWS, _ROWS),
    ),
    "scans": (
        op("cumsum", partial(torch.cumsum, dim=1), _ROWS),
        op("cumsum(flat)", partial(torch.cumsum, dim=0), _ALL),
        op("cumprod", partial(torch.cumprod, dim=1), _NEAR_ONE),
        op("cummax", partial(torch.cummax, dim=1), _ROWS),
        op("logcumsumexp", partial(torch.logcumsumexp, dim=1), _SHORT_ROWS),
    ),
    "sorting": (
        op("sort", torch.sort, _TIED_ROWS),
        op("sort(flat)", torch.sort, index(1000, 1 << 16), backward=False),
        op("topk", partial(torch.topk, k=50), _TIED_ROWS),
        op("kthvalue", partial(torch.kthvalue, k=50), _TIED_ROWS),
        op("median", partial(torch.median, dim=1), _TIED_ROWS),
        op("mode", torch.mode, _TIED_ROWS),
        op("quantile", partial(torch.quantile, q=0.3, dim=1), _SHORT_ROWS),
        op("unique", lambda x: x.unique(return_inverse=True, return_counts=True), index(999, 1 << 16), backward=False),
        op("searchsorted", torch.searchsorted, _SHORT_ROWS.then(lambda x: x.sort()[0]), _SHORT_ROWS, backward=False),
    ),
    "elementwise": (
        *(op(name, getattr(torch, name), _ROWS) for name in ("exp", "expm1", "sin", "tanh", "sigmoid", "erf")),
        *(op(name, getattr(torch, name), _POSITIVE) for name in ("log", "log1p", "sqrt", "rsqrt")),
        *(op(name, getattr(torch, name), _ROWS, _POSITIVE) for name in ("mul", "div", "atan2")),
        *(op(name, getattr(F, name), _ROWS) for name in _ACTIVATIONS),
        op("gelu(approximate=tanh)", partial(F.gelu, approximate="tanh"), _ROWS),
        op("pow", torch.pow, _POSITIVE, _ROWS),
        op("add(broadcast)", partial(torch.add, alpha=0.3), _ROWS, real(4099)),
        op("addcmul", partial(torch.addcmul, value=0.3), _ROWS, _ROWS, _ROWS),
        op("lerp", partial(torch.lerp, weight=0.3), _ROWS, _ROWS),
        op("prelu", F.prelu, _ROWS, real(1)),
        op("where", torch.where, batch(index(2, 33, 4099).then(Tensor.bool)), _ROWS, _ROWS),
    ),
    # The generator is seeded before each call.
    "random": (
        op("dropout", F.dropout, real(33, 4099)),
        op("randn", torch.randn_like, _ALL, backward=False),
        op("bernoulli", torch.bernoulli, _ALL.then(torch.sigmoid), backward=False),
        op("multinomial", partial(torch.multinomial, num_samples=9), real(65, 515).then(torch.exp), backward=False),
        op("randperm", lambda x: torch.randperm(len(x), device=x.device), _ALL, backward=False),
    ),
}
