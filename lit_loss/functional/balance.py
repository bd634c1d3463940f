"""GFlowNet balance losses.

A trajectory of n transitions visits s_0 to s_n, and its reward stands for the last flow: log F(s_n) = log R. The piece
from s_i to s_j is out of balance by::

    δ_ij = log F(s_i) + Σ log P_F - Σ log P_B - log F(s_j)

Each loss is a sum of δ² with weights that add up to 1 over the window. The weightings have torchgfn's names.
"""

import math
from numbers import Real
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.floats import at_least_float32, reciprocal_or_zero, widest
from lit_loss.functional.options import check_choice
from lit_loss.functional.terms import KeyedCount, LossTerm

Weighting = Literal["TB", "DB", "ModifiedDB", "equal_within", "equal", "geometric_within", "geometric"]


def trajectory_balance(
    log_pf: Tensor, log_pb: Tensor | None, log_z: Tensor, log_rewards: Tensor, lengths: Tensor
) -> LossTerm:
    """The mean over trajectories of ``(log Z + Σ log P_F - Σ log P_B - log R)²`` (Malkin et al. 2022).

    The other arguments are those of :func:`subtrajectory_balance`.

    Args:
        log_z: The estimate of log Z: one number, or ``[rows]`` for a conditional sampler.

    >>> log_pf = torch.tensor([[-1.0, -2.0], [-1.0, torch.nan]])
    >>> trajectory_balance(log_pf, None, torch.tensor(4.0), torch.zeros(2), torch.tensor([2, 1])).local_value()
    tensor(5.)
    """
    is_step, log_ratios, log_rewards = _without_padding(log_pf, log_pb, log_rewards, lengths)
    _check_floats("log_z", log_z, (), (1,), lengths.shape)
    errors = at_least_float32(log_z).where(is_step.any(1), 0) - log_rewards + log_ratios.sum(1)
    return _term(errors.square().sum(), lengths, log_pf.shape[1], "TB", 1.0)


def detailed_balance(
    log_pf: Tensor, log_pb: Tensor | None, log_flows: Tensor, log_rewards: Tensor, lengths: Tensor
) -> LossTerm:
    """The mean squared balance error δ² over single transitions (Bengio et al. 2021).

    The arguments are those of :func:`subtrajectory_balance`.

    >>> log_pf, log_flows = torch.tensor([[-1.0, -2.0]]), torch.tensor([[4.0, 2.0]])
    >>> detailed_balance(log_pf, None, log_flows, torch.zeros(1), torch.tensor([2])).local_value()
    tensor(0.5000)
    """
    return subtrajectory_balance(log_pf, log_pb, log_flows, log_rewards, lengths, weighting="DB")


def subtrajectory_balance(
    log_pf: Tensor,
    log_pb: Tensor | None,
    log_flows: Tensor,
    log_rewards: Tensor,
    lengths: Tensor,
    *,
    weighting: Weighting = "geometric_within",
    lamda: float = 0.9,
) -> LossTerm:
    """A weighted mean of the squared balance error δ² over sub-trajectories (Madan et al. 2023), in float32 or wider.

    Column t describes the transition from s_t to s_t+1. Columns from a row's length on are padding: they may hold
    anything, and get no gradient. A row of length 0 is padding as a whole.

    Args:
        log_pf: ``[rows, steps]``, log P_F(s_t+1 | s_t).
        log_pb: ``[rows, steps]``, log P_B(s_t | s_t+1), which is 0 for an exit. None if each state has one parent.
        log_flows: ``[rows, steps]``, log F(s_t).
        log_rewards: ``[rows]``, the logarithm of each trajectory's reward.
        lengths: ``[rows]`` integers from 0 to ``steps``: each trajectory's number of transitions, an exit included. A
            length outside that range is an error on the host. On another device, or in compiled code, it makes the
            total NaN, since a check would make the host wait.
        weighting: Which sub-trajectories count, and how much. The weightings that end in ``_within`` weigh all
            trajectories equally, and so do ``"TB"`` and ``"ModifiedDB"``.
        lamda: In the two geometric weightings, a sub-trajectory's weight is multiplied by this for each further
            transition.

    Returns:
        A term for ``normalized_loss``. Its ``local_value()`` is the loss of these rows alone.

    >>> log_pf, log_flows = torch.tensor([[-1.0, -2.0]]), torch.tensor([[4.0, 2.0]])
    >>> subtrajectory_balance(log_pf, None, log_flows, torch.zeros(1), torch.tensor([2]), lamda=2).local_value()
    tensor(0.7500)
    """
    check_weighting(weighting, lamda)
    is_step, log_ratios, rewards = _without_padding(log_pf, log_pb, log_rewards, lengths)
    _check_floats("log_flows", log_flows, log_pf.shape)
    if weighting == "TB":
        return trajectory_balance(log_pf, log_pb, log_flows[:, :1].sum(1), log_rewards, lengths)

    flows = at_least_float32(log_flows).where(is_step, 0)
    next_flows = _next(flows).where(_next(is_step), rewards[:, None])
    errors = (flows - next_flows + log_ratios).where(is_step, 0)
    is_one_step = weighting in ("DB", "ModifiedDB")
    totals = errors.square().sum(1, keepdim=True) if is_one_step else _totals_by_size(errors, is_step)
    if weighting in ("ModifiedDB", "equal_within", "geometric_within"):
        ratio = lamda if weighting == "geometric_within" else 1.0
        totals = totals * _weights_within(is_step.sum(1), totals.shape[1], ratio).to(totals)
    total = totals.sum(0) if weighting == "geometric" else totals.sum()
    return _term(total, lengths, log_pf.shape[1], weighting, lamda)


def balance_count(
    lengths: Tensor, *, weighting: Weighting = "geometric_within", lamda: float = 0.9
) -> Tensor | KeyedCount:
    """The count of a balance term, for ``loss_counts``. It reads the lengths, so call it on the host.

    :func:`trajectory_balance` has the weighting ``"TB"``, and :func:`detailed_balance` has ``"DB"``.

    Args:
        lengths: ``[rows]`` integers: each trajectory's number of transitions, and 0 for a row of padding.
        weighting: The weighting that the loss is given.
        lamda: The ``lamda`` that the loss is given.

    >>> balance_count(torch.tensor([3, 1, 0]), weighting="equal")
    tensor(7)
    """
    check_weighting(weighting, lamda)
    _check_lengths(lengths)
    if (lengths < 0).any():
        raise ValueError(f"`lengths` holds {int(lengths.min())}. Count each row's transitions, and give padding 0.")
    return _count(lengths, int(lengths.max()) if len(lengths) else 0, weighting, lamda)


def check_weighting(weighting: str, lamda: float) -> None:
    check_choice("weighting", weighting, Weighting)
    if not (isinstance(lamda, Real) and 0 < lamda < math.inf):
        raise ValueError(
            f"lamda must be a finite number above 0, but is {lamda!r}. "
            'For single transitions choose weighting="DB" or "ModifiedDB", and for whole trajectories "TB".'
        )


def _check_lengths(lengths: Tensor) -> None:
    """What can be checked without reading a value."""
    if not isinstance(lengths, Tensor) or lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise TypeError(f"`lengths` must be a tensor of integers, each row's transitions, but is {_kind(lengths)}.")
    if lengths.ndim != 1:
        raise ValueError(f"`lengths` must be [rows], but has shape {tuple(lengths.shape)}. Sum a mask over its steps.")


def has_bad_length(lengths: Tensor, steps: int) -> Tensor:
    return ((lengths < 0) | (lengths.long() > steps)).any()


def bad_length_message(steps: int) -> str:
    return (
        f"`lengths` must lie between 0 and {steps}, the columns of `log_pf`, but one does not. "
        "Count a row's transitions, which are one fewer than its states, and give a row of padding 0."
    )


def _without_padding(
    log_pf: Tensor, log_pb: Tensor | None, log_rewards: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Which columns are transitions, log P_F - log P_B, and log R. Padding is zeroed before a NaN there can spread."""
    _check_lengths(lengths)
    is_matrix = isinstance(log_pf, Tensor) and log_pf.ndim == 2
    _check_floats("log_pf", log_pf, (len(lengths), log_pf.shape[1] if is_matrix else "steps"))
    if log_pb is not None:
        _check_floats("log_pb", log_pb, log_pf.shape)
    _check_floats("log_rewards", log_rewards, lengths.shape)
    is_step = torch.arange(log_pf.shape[1], device=log_pf.device) < lengths.to(log_pf.device)[:, None]
    log_ratios = at_least_float32(log_pf).where(is_step, 0)
    if log_pb is not None:
        log_ratios = log_ratios - at_least_float32(log_pb).where(is_step, 0)
    return is_step, log_ratios, at_least_float32(log_rewards).where(is_step.any(1), 0)


def _next(values: Tensor) -> Tensor:
    return F.pad(values, (0, 1))[:, 1:]


def _totals_by_size(errors: Tensor, is_step: Tensor) -> Tensor:
    """``[rows, steps]``: Σδ² over each row's pieces of 1, 2, ... transitions, from the δ of single transitions."""
    steps = errors.shape[1]
    if steps == 0:
        return errors

    def from_each_start(values: Tensor) -> Tensor:
        return F.pad(values, (0, steps - 1)).unfold(1, steps, 1)  # [rows, start, size]

    # The inner flows cancel. One running sum per start keeps the digits that a difference of two sums would lose.
    return from_each_start(errors).cumsum(2).where(from_each_start(is_step), 0).square().sum(1)


def _pieces(lengths: Tensor, sizes: int) -> Tensor:
    """``[rows, sizes]``: how many pieces of 1, 2, ... transitions each row has."""
    return (lengths[:, None] - torch.arange(sizes, device=lengths.device)).clamp(min=0)


def _log_powers(lamda: float, sizes: int, device: torch.device) -> Tensor:
    return widest(torch.arange(sizes, device=device)) * math.log(lamda)


def _weights_within(lengths: Tensor, sizes: int, lamda: float) -> Tensor:
    """``[rows, sizes]``: the weight of one piece of each size, such that a row's pieces weigh 1 together."""
    pieces = widest(_pieces(lengths, sizes))
    shares = (pieces.log() + _log_powers(lamda, sizes, lengths.device)).softmax(1)
    return shares.where(pieces > 0, 0) * reciprocal_or_zero(pieces)


def _count(lengths: Tensor, steps: int, weighting: Weighting, lamda: float) -> Tensor | KeyedCount:
    lengths = lengths.long()
    if weighting == "geometric":
        # The window's longest trajectory is not known here, so the weights stay logarithms until it is.
        sizes = torch.arange(1, steps + 1, device=lengths.device)
        return KeyedCount(sizes, _pieces(lengths, steps).sum(0), log_weights=_log_powers(lamda, steps, lengths.device))
    if weighting == "DB":
        return lengths.sum()
    if weighting == "equal":
        return (lengths * (lengths + 1) // 2).sum()
    return (lengths > 0).sum()


def _term(total: Tensor, lengths: Tensor, steps: int, weighting: Weighting, lamda: float) -> LossTerm:
    is_bad = has_bad_length(lengths, steps)
    if lengths.device.type != "cpu" or torch.compiler.is_compiling():
        total = total.masked_fill(is_bad.to(total.device), torch.nan)
    elif is_bad:
        raise ValueError(bad_length_message(steps))
    return LossTerm(total, _count(lengths, steps, weighting, lamda))


def _check_floats(name: str, values: Tensor, *shapes: tuple[int | str, ...]) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise TypeError(f"`{name}` must be a tensor of floats, but is {_kind(values)}.")
    if tuple(values.shape) not in [tuple(shape) for shape in shapes]:
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"`{name}` has shape {list(values.shape)}, but must be {expected}. {_SHAPE_ADVICE[name]}")


def _kind(value: object) -> str:
    return f"of {value.dtype}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


_SHAPE_ADVICE = {
    "log_pf": "Give the log-probability of each action taken, with a row per length. Transpose torchgfn's tensors.",
    "log_pb": "Give one for each transition of `log_pf`, with 0 for an exit.",
    "log_flows": "Give the flow of the state that each transition leaves, and none for the last state.",
    "log_rewards": "Give one for each trajectory.",
    "log_z": "Give one number, or one for each trajectory.",
}
