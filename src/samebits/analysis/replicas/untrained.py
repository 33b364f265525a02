"""Decides about frozen weights, buffers and modules outside training, which ranks often keep for themselves."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...model.sharing import Standing, Use
from .flips import single_flip
from .holders import Basis, Outcome, Ranks, Reason, Tensor, within, wrapped_groups
from .timeline import agreeing, differ


def judge_untrained(tensor: Tensor, of_the_model: Sequence[Ranks], trained_values: Collection[int]) -> Outcome:
    """`of_the_model` are the groups that share every trained weight, if the job is as simple as that."""
    if tensor.standing in (Standing.IGNORED, Standing.BROADCAST):
        return tensor.left_out(Reason.IGNORED if tensor.standing is Standing.IGNORED else Reason.BROADCAST)
    is_frozen = tensor.first.use is Use.FROZEN
    if is_frozen and (groups := wrapped_groups(tensor)):
        basis = Basis.WRAPPER
    else:
        basis, groups = Basis.BEGAN_EQUAL, within(tensor, of_the_model if is_frozen else ()) or tensor.began_equal()
    decided: Outcome = []
    for ranks in groups:
        reason = _kept_locally(tensor, ranks, trained_values)
        decided += tensor.left_out(reason) if reason else tensor.shared([ranks], basis)
    return decided or tensor.left_out(_as_its_own(tensor))


def _kept_locally(tensor: Tensor, ranks: Ranks, trained_values: Collection[int]) -> Reason | None:
    series, held = tensor.among(ranks), tensor.first
    seen = {rank: {values[rank] for values in series.values() if rank in values} for rank in ranks}
    changing = [rank for rank in ranks if len(seen[rank]) > 1]
    if not changing:
        return None
    parted = set(next((values for values in series.values() if differ(values)), {}).values())
    is_float = "float" in held.dtype
    if is_float and len(parted) == 2 and single_flip(min(parted), max(parted), held.dtype, held.shape):
        return None
    new_values = parted - set(next(iter(series.values())).values())
    is_snapshot = held.use is Use.COMPANION and any(value in trained_values for value in new_values)
    if is_snapshot or (changing == [ranks[0]] and (held.use is not Use.FROZEN or len(seen[ranks[0]]) > 2)):
        return Reason.ONE_KEEPS
    is_constant_elsewhere = len(changing) < len(ranks) and all(len(seen[rank]) <= 2 for rank in ranks)
    moves_in_step = is_float and ranks in agreeing(series)
    return None if held.use is Use.FROZEN or is_constant_elsewhere or moves_in_step else _as_its_own(tensor)


def _as_its_own(tensor: Tensor) -> Reason:
    return Reason.LOCAL_BUFFER if tensor.first.use is Use.BUFFER else Reason.OWN
