"""Ops that read or write by index. The indices repeat, since that is what makes writes race."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..entries import batch, index, op, real, rows

_N = 1 << 17
_FLAT = real(1000), index(1000, _N), real(_N)
_TABLE = real(500, 64), index(500, 4096), real(4096, 64)
_ALONG = rows(33, 300), batch(index(300, 33, 4099)), rows(33, 4099)
# Where the last write wins, a race shows only if the threads' last writes to a place come at about the same time.
_SELDOM = real(_N // 2), index(_N // 2, _N), real(_N)
_MASK = batch(index(2, 33, 4099).then(Tensor.bool))
_BAGS = batch(index(500, 257, 20)), real(500, 64)
_ENTRIES = index(500, 2, 40_000), real(40_000)
_REDUCTIONS = ("sum", "prod", "mean", "amax")


def _sparse(places: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(places, values, (500, 500), check_invariants=False)


def _sparse_embedding_gradient(indices: Tensor, table: Tensor, gradient: Tensor) -> Tensor:
    table = table.detach().requires_grad_()
    return torch.autograd.grad(F.embedding(indices, table, sparse=True), table, gradient)[0].coalesce().values()


GROUPS = {
    "indexing": (
        op("getitem", lambda x, i: x[i], *_FLAT[:2]),
        op("getitem(rows)", lambda x, i: x[i], *_TABLE[:2]),
        op("getitem(columns)", lambda x, i: x[:, i], rows(33, 300), index(300, 4099)),
        op("getitem(two indices)", lambda x, i, j: x[i, j], real(30, 30), index(30, _N), index(30, _N)),
        op("getitem(float64)", lambda x, i: x[i], real(1000).then(Tensor.double), index(1000, _N)),
        op("index_put(accumulate=True)", lambda x, i, v: x.index_put((i,), v, accumulate=True), *_FLAT),
        op("index_put(accumulate=False)", lambda x, i, v: x.index_put((i,), v), *_SELDOM),
        op("put(accumulate=True)", partial(torch.put, accumulate=True), *_FLAT),
        op("put(accumulate=False)", torch.put, *_SELDOM),
        op("take", torch.take, *_FLAT[:2]),
        op("take_along_dim", partial(torch.take_along_dim, dim=1), *_ALONG[:2]),
        op("index_select", lambda x, i: x.index_select(0, i), *_TABLE[:2]),
        op("index_add", lambda x, i, v: x.index_add(0, i, v), *_TABLE),
        op("index_copy", lambda x, i, v: x.index_copy(0, i, v), *_SELDOM),
        op("index_fill", lambda x, i: x.index_fill(0, i, 2.0), *_SELDOM[:2]),
        op("index_reduce(reduce=mean)", lambda x, i, v: x.index_reduce(0, i, v, "mean"), *_TABLE),
        op("gather", lambda x, i: x.gather(1, i), *_ALONG[:2]),
        op("gather(flat)", lambda x, i: x.gather(0, i), *_FLAT[:2]),
        op("scatter", lambda x, i, v: x.scatter(1, i, v), *_ALONG),
        op("scatter_add", lambda x, i, v: x.scatter_add(1, i, v), *_ALONG),
        op("scatter_add(flat)", lambda x, i, v: x.scatter_add(0, i, v), *_FLAT),
        op("scatter_add(expanded)", lambda x, i, v: x.scatter_add(0, i[:, None].expand_as(v), v), *_TABLE),
        *(
            op(f"scatter_reduce(reduce={how})", lambda x, i, v, how=how: x.scatter_reduce(1, i, v, how), *_ALONG)
            for how in _REDUCTIONS
        ),
        op("masked_select", torch.masked_select, real(33, 4099), index(2, 33, 4099).then(Tensor.bool)),
        op("masked_scatter", torch.masked_scatter, real(_N), index(2, _N).then(Tensor.bool), real(_N)),
        op("masked_fill", lambda x, mask: x.masked_fill(mask, 2.0), rows(33, 4099), _MASK),
        op("repeat_interleave", lambda x, times: x.repeat_interleave(times, 0), real(500, 64), index(16, 500)),
        op("bincount", torch.bincount, *_FLAT[1:], backward=False),
        op("histc", partial(torch.histc, bins=100), real(_N), backward=False),
        op("histogram", lambda x, w: torch.histogram(x, 100, weight=w), real(_N), real(_N), backward=False),
    ),
    "embedding": (
        op("embedding", F.embedding, *_BAGS),
        op("embedding(scale_grad_by_freq=True)", partial(F.embedding, scale_grad_by_freq=True), *_BAGS),
        op("embedding(sparse gradient)", _sparse_embedding_gradient, _TABLE[1], *_TABLE[::2], backward=False),
        *(op(f"embedding_bag(mode={m})", partial(F.embedding_bag, mode=m), *_BAGS) for m in ("sum", "mean", "max")),
        op(
            "embedding_bag(mode=sum, weighted)",
            lambda i, table, w: F.embedding_bag(i, table, mode="sum", per_sample_weights=w),
            *_BAGS,
            rows(257, 20),
        ),
    ),
    "sparse": (
        op("coalesce", lambda i, v: _sparse(i, v).coalesce().values(), *_ENTRIES, backward=False),
        op("to_dense", lambda i, v: _sparse(i, v).to_dense(), *_ENTRIES, backward=False),
        op("sparse.sum", lambda i, v: torch.sparse.sum(_sparse(i, v), 0).to_dense(), *_ENTRIES, backward=False),
        op("sparse.mm", lambda i, v, x: torch.sparse.mm(_sparse(i, v.detach()), x), *_ENTRIES, real(500, 32)),
        op("sparse.mm(csr)", lambda i, v, x: _sparse(i, v.detach()).to_sparse_csr() @ x, *_ENTRIES, real(500, 32)),
        op("sparse.softmax", lambda i, v: torch.sparse.softmax(_sparse(i, v), 1).values(), *_ENTRIES, backward=False),
    ),
}
