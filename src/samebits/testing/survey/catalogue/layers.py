"""The layers and losses of neural networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..entries import Input, Op, batch, index, op, real, rows, weight

_SIZES = {1: (1031,), 2: (33, 33), 3: (11, 11, 11)}
_IMAGES = {dims: rows(5, 8, *size) for dims, size in _SIZES.items()}
_IMAGE = _IMAGES[2]
_TOKENS = rows(257, 515)
_CHANNELS = real(8), real(8)
_HEADS = (rows(3, 4, 129, 32),) * 3
_SCORES, _CLASSES = real(1031, 65), index(65, 1031)
_PAIR = real(33, 4099), real(33, 4099)
_CHANCES = real(33, 4099).then(lambda x: (x / 12 + 0.5).clamp(0.01, 0.99))
_MODES = {"nearest": 2, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3, "area": 2}


def _in_each_dimension(name: str, **options: Any) -> Iterator[Op]:
    for dims, image in _IMAGES.items():
        yield op(f"{name}{dims}d", partial(getattr(F, f"{name}{dims}d"), **options), image)


def _convolutions(name: str) -> Iterator[Op]:
    for dims, image in _IMAGES.items():
        yield op(f"{name}{dims}d", getattr(F, f"{name}{dims}d"), image, weight(8, 8, *[3] * dims), real(8))


def _paddings(name: str, mode: str) -> Iterator[Op]:
    for dims, image in _IMAGES.items():
        yield op(f"{name}_pad{dims}d", partial(F.pad, pad=(5, 5) * dims, mode=mode), image)


def _recurrent(name: str, gates: int) -> Op:
    """The functions behind nn.LSTM and its kin take their weights as arguments, which the modules do not."""

    def run(sequences: Tensor, *weights: Tensor) -> Any:
        start = sequences.new_zeros(1, len(sequences), 64)
        state = (start, start) if name == "lstm" else start
        return getattr(torch, name)(sequences, state, weights, True, 1, 0.0, True, False, True)[0]

    return op(name, run, rows(17, 6, 64), *[weight(gates * 64, 64)] * 2, *[real(gates * 64)] * 2)


def _multi_head(tokens: Tensor, packed: Tensor, out: Tensor) -> Tensor:
    x = tokens.transpose(0, 1)
    attended = F.multi_head_attention_forward(x, x, x, 64, 4, packed, None, None, None, False, 0.0, out, None)
    return attended[0].transpose(0, 1)


def _ctc(scores: Tensor, targets: Tensor) -> Tensor:
    lengths = torch.full((len(targets),), 64), torch.full((len(targets),), 12)
    return F.ctc_loss(scores.transpose(0, 1), targets + 1, *lengths, reduction="none")


def _batch_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, scale, shift, training=True)


def _channels_last(image: Input) -> Input:
    return image.then(lambda x: x.contiguous(memory_format=torch.channels_last))


def _unpool(x: Tensor) -> Tensor:
    return F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), (3, 3), (2, 2))


_attend: Callable[..., Tensor] = F.scaled_dot_product_attention

GROUPS = {
    "convolution": (
        *_convolutions("conv"),
        *_convolutions("conv_transpose"),
        op("conv2d(depthwise)", partial(F.conv2d, groups=8), _IMAGE, weight(8, 1, 3, 3)),
        op("conv2d(1x1)", F.conv2d, rows(5, 128, 14, 14), weight(64, 128, 1, 1)),
        op("conv2d(channels last)", F.conv2d, _channels_last(_IMAGE), weight(16, 8, 3, 3)),
        op("conv2d(float64)", F.conv2d, _IMAGE.then(Tensor.double), weight(8, 8, 3, 3).then(Tensor.double)),
        op("unfold", partial(F.unfold, kernel_size=3), _IMAGE),
        op("fold", partial(F.fold, output_size=33, kernel_size=3), rows(5, 36, 31 * 31)),
    ),
    "norms": (
        op("layer_norm", lambda x, w, b: F.layer_norm(x, (515,), w, b), _TOKENS, real(515), real(515)),
        op("rms_norm", lambda x, w: F.rms_norm(x, [515], w), _TOKENS, real(515)),
        op("batch_norm", _batch_norm, real(5, 8, 33, 33), *_CHANNELS),
        op("batch_norm(flat)", _batch_norm, real(1031, 65), real(65), real(65)),
        op("batch_norm(channels last)", _batch_norm, _channels_last(real(5, 8, 33, 33)), *_CHANNELS),
        op("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), _IMAGE, *_CHANNELS),
        op("group_norm(channels last)", lambda x, w, b: F.group_norm(x, 2, w, b), _channels_last(_IMAGE), *_CHANNELS),
        op("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), _IMAGE, *_CHANNELS),
        op("local_response_norm", partial(F.local_response_norm, size=3), _IMAGE),
        op("normalize", F.normalize, _TOKENS),
    ),
    "pooling": (
        *_in_each_dimension("max_pool", kernel_size=3, stride=2),
        *_in_each_dimension("avg_pool", kernel_size=3, stride=2),
        *_in_each_dimension("adaptive_max_pool", output_size=7),
        *_in_each_dimension("adaptive_avg_pool", output_size=7),
        op(
            "fractional_max_pool2d", partial(F.fractional_max_pool2d, kernel_size=3, output_size=20), real(5, 8, 33, 33)
        ),
        op("max_unpool2d", _unpool, _IMAGE),
    ),
    "resampling": (
        *(
            op(f"interpolate(mode={mode})", partial(F.interpolate, scale_factor=1.4, mode=mode), _IMAGES[dims])
            for mode, dims in _MODES.items()
        ),
        op(
            "interpolate(mode=bilinear, antialias=True)",
            partial(F.interpolate, size=20, mode="bilinear", antialias=True),
            _IMAGE,
        ),
        op("grid_sample", partial(F.grid_sample, align_corners=False), _IMAGE, rows(5, 33, 33, 2)),
        op("grid_sample(3d)", partial(F.grid_sample, align_corners=False), _IMAGES[3], rows(5, 9, 9, 9, 3)),
        op("affine_grid", lambda x: F.affine_grid(x, [len(x), 1, 65, 65], align_corners=False), rows(5, 2, 3)),
        *_paddings("reflection", "reflect"),
        *_paddings("replication", "replicate"),
    ),
    "attention": (
        op("scaled_dot_product_attention", _attend, *_HEADS),
        op("scaled_dot_product_attention(causal)", partial(_attend, is_causal=True), *_HEADS),
        op("scaled_dot_product_attention(bias)", _attend, *_HEADS, real(129, 129)),
        op("scaled_dot_product_attention(bfloat16)", _attend, *(x.then(Tensor.bfloat16) for x in _HEADS)),
        op("multi_head_attention", _multi_head, rows(5, 65, 64), weight(192, 64), weight(64, 64)),
    ),
    "recurrent": (_recurrent("lstm", 4), _recurrent("gru", 3), _recurrent("rnn_tanh", 1)),
    "losses": (
        op("cross_entropy", F.cross_entropy, _SCORES, _CLASSES),
        op("cross_entropy(each)", partial(F.cross_entropy, reduction="none"), batch(_SCORES), batch(_CLASSES)),
        op("cross_entropy(smoothed)", partial(F.cross_entropy, label_smoothing=0.1), _SCORES, _CLASSES),
        op("nll_loss", F.nll_loss, _SCORES, _CLASSES),
        op("nll_loss(2d)", F.nll_loss, real(5, 8, 65, 65), index(8, 5, 65, 65)),
        op("multi_margin_loss", F.multi_margin_loss, _SCORES, _CLASSES),
        *(op(name, getattr(F, name), *_PAIR) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")),
        op("binary_cross_entropy", F.binary_cross_entropy, _CHANCES, _CHANCES),
        op("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, _PAIR[0], _CHANCES),
        op("kl_div", partial(F.kl_div, reduction="batchmean"), _PAIR[0], _CHANCES),
        op("ctc_loss", _ctc, rows(9, 64, 20).then(lambda x: x.log_softmax(2)), batch(index(19, 9, 12))),
    ),
}
