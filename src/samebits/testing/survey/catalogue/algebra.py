"""Matrix products, linear algebra and Fourier transforms."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, fft, linalg
from torch.nn import functional as F

from ..entries import op, real, rows, weight

_N = 160
_LONG = real(1 << 17 | 3)
_SQUARE = weight(_N, _N).then(lambda x: x + 3 * torch.eye(_N))
# Sums of whole numbers are exact, so that the input does not itself depend on the threads.
_POSITIVE = real(_N, _N).then(lambda x: (x + x.T).round() + _N * torch.eye(_N))
_SQUARES = rows(33, 32, 32).then(lambda x: x + 16 * torch.eye(32))
_LINEAR = rows(65, 1024), weight(256, 1024), real(256)

GROUPS = {
    "matmul": (
        op("mm", torch.mm, rows(129, 515), real(515, 257)),
        op("mm(long inner dimension)", torch.mm, rows(9, 20_001), real(20_001, 9)),
        op("mm(float64)", torch.mm, rows(129, 515).then(Tensor.double), real(515, 129).then(Tensor.double)),
        op("bmm", torch.bmm, rows(9, 65, 257), rows(9, 257, 65)),
        op("baddbmm", torch.baddbmm, rows(9, 65, 65), rows(9, 65, 257), rows(9, 257, 65)),
        op("addbmm", torch.addbmm, real(65, 65), real(9, 65, 257), real(9, 257, 65)),
        op("mv", torch.mv, rows(257, 1031), real(1031)),
        op("dot", torch.dot, _LONG, _LONG),
        op("linear", F.linear, *_LINEAR),
        op("linear(bfloat16)", F.linear, *(x.then(Tensor.bfloat16) for x in (rows(33, 512), weight(64, 512)))),
        op("bilinear", F.bilinear, rows(65, 64), rows(65, 64), weight(8, 64, 64)),
        op("einsum", partial(torch.einsum, "bij,jk->bik"), rows(9, 33, 257), real(257, 129)),
        op("cdist", torch.cdist, rows(129, 64), real(257, 64)),
        op("cdist(p=1)", partial(torch.cdist, p=1), rows(129, 64), real(129, 64)),
        op("pdist", F.pdist, real(129, 64)),
    ),
    "linalg": (
        op("linalg.solve", linalg.solve, _SQUARE, real(_N, 33)),
        op("linalg.solve(batched)", linalg.solve, _SQUARES, rows(33, 32, 8)),
        op("linalg.solve_triangular", partial(linalg.solve_triangular, upper=True), _SQUARE, real(_N, _N)),
        op("linalg.inv", linalg.inv, _SQUARE),
        op("linalg.slogdet", linalg.slogdet, _SQUARE),
        op("linalg.lu", linalg.lu, _SQUARE),
        op("linalg.cholesky", linalg.cholesky, _POSITIVE),
        op("linalg.qr", linalg.qr, _SQUARE),
        op("linalg.eigh", linalg.eigh, _POSITIVE),
        op("linalg.svd", partial(linalg.svd, full_matrices=False), real(_N, 64)),
        op("linalg.lstsq", lambda a, b: linalg.lstsq(a, b).solution, real(_N, 64), real(_N, 8), backward=False),
        op("linalg.matrix_exp", linalg.matrix_exp, weight(96, 96)),
    ),
    "fft": (
        op("fft.fft", fft.fft, rows(33, 2048)),
        op("fft.fft(flat)", fft.fft, real(1 << 17)),
        op("fft.rfft", fft.rfft, rows(33, 3000)),
        op("fft.irfft", lambda x: fft.irfft(torch.view_as_complex(x)), rows(33, 1025, 2)),
        op("fft.rfft2", fft.rfft2, rows(5, 128, 128)),
        op("stft", lambda x, w: torch.stft(x, 256, window=w, return_complex=True), rows(5, 8000), real(256)),
    ),
}
