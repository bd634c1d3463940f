"""The KL divergence between a student's and a teacher's softmax, in the place of cross-entropy in the chunked head."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_loss.functional.chunks import product_dtype, rows_per_chunk
from lit_loss.functional.kernel_op import run_kernel_
from lit_loss.functional.linear import check_layer, products_of, score_rows, weights_of
from lit_loss.functional.softmax import Softmax, cap_

# Only the matrix products need long chunks. The rest goes a few rows at a time, so its temporaries stay small.
_LOGITS_PER_BLOCK = {"cpu": 2**19}
_LOGITS_PER_BLOCK_ELSEWHERE = 2**25


def linear_kl_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    token_weights: Tensor | None = None,
    reverse: bool = False,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The weighted sum of each position's KL(teacher ‖ student), from both models' hidden states, in float32 or wider.

    Only a chunk of each model's logits exists at a time. The student's gradients are made in the same pass, and the
    teacher gets none. There is no factor of temperature² (Hinton et al. 2015), and there are no second derivatives.

    Args:
        hidden: ``[..., H]``, the inputs of the student's output layer.
        weight: ``[columns, H]``, that layer's weight.
        teacher_hidden: ``[..., H']``, the inputs of the teacher's output layer, at the same positions.
        teacher_weight: ``[columns', H']``, that layer's weight.
        token_weights: A factor of either sign for each position, as ``[...]`` or a shape that broadcasts to it. By
            default 1. If they are on the host, positions of weight 0 are skipped.
        reverse: Take KL(student ‖ teacher) instead.
        temperature: Both models' logits are divided by it, after any cap.
        vocab_size: The number of token ids. Either model's further columns are padding, and get no probability or
            gradient. By default all columns are ids, so both must have equally many.
        bias: ``[columns]``, the bias of the student's output layer.
        teacher_bias: ``[columns']``, the teacher's.
        softcap: Turns each of the student's logits x into ``softcap · tanh(x / softcap)``, as in Gemma 2.
        teacher_softcap: The same for the teacher.
        chunk_size: The most rows whose logits exist at once, with the default of :func:`linear_cross_entropy`.

    >>> sure, even = torch.tensor([[50.0], [0.0]]), torch.zeros(2, 3)
    >>> linear_kl_divergence(torch.ones(1, 3), even, torch.ones(1, 1), sure).exp().round().item()
    2.0
    """
    shape = hidden.shape[:-1]
    check_layer(hidden, weight, bias, shape, "hidden, weight and the positions")
    check_layer(teacher_hidden, teacher_weight, teacher_bias, shape, "teacher_hidden, teacher_weight and the positions")
    rows, teacher_rows = (part.reshape(-1, part.shape[-1]) for part in (hidden, teacher_hidden))
    weights = weights_of(token_weights, shape, "positions")
    is_on_host = token_weights is not None and weights.is_cpu
    if is_on_host and not weights.requires_grad and not weights.all():
        places = weights.nonzero()[:, 0]
        weights, places = weights[places], places.to(hidden.device, non_blocking=True)
        rows, teacher_rows = rows.index_select(0, places), teacher_rows.index_select(0, places)
    teacher = Teacher.of_products(products_of(teacher_rows, teacher_weight, teacher_bias), vocab_size, teacher_softcap)
    divergence = Divergence(vocab_size, softcap=softcap, teacher=teacher, reverse=reverse, temperature=temperature)
    numbers, weights = torch.arange(len(rows), device=rows.device), weights.to(rows.device, non_blocking=True)
    return score_rows(rows, weight, bias, numbers, divergence, weights=weights, chunk_size=chunk_size)[0]


@dataclass(frozen=True, eq=False)
class Teacher:
    """All columns of a teacher's logits for n rows, before its cap: a sum of products, or ``[n, columns]`` as such.

    ``vocab_size`` is None for a teacher that does not say which of its columns are padding.
    """

    products: Sequence[tuple[Tensor, Tensor]]
    logits: Tensor | None
    vocab_size: int | None
    softcap: float | None

    def __post_init__(self) -> None:
        Softmax(self.vocab_size, softcap=self.softcap).size(self.columns)

    @classmethod
    def of_products(
        cls, products: Sequence[tuple[Tensor, Tensor]], vocab_size: int | None, softcap: float | None
    ) -> "Teacher":
        """The first weight and any autocast set the precision, as for the student."""
        dtype = product_dtype(products[0][1])
        return cls([(a.detach().to(dtype), b.detach().to(dtype)) for a, b in products], None, vocab_size, softcap)

    @property
    def columns(self) -> int:
        return len(self.products[0][1]) if self.logits is None else self.logits.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.products[0][1].dtype if self.logits is None else self.logits.dtype

    def at(self, rows: Tensor, columns: slice, stride: int | None = None) -> Tensor:
        """These rows' logits in these columns. With a ``stride``, each row is that long, and its end is left unset."""
        width = len(range(self.columns)[columns])
        memory = rows.new_empty(len(rows), width if stride is None else stride, dtype=self.dtype)
        if self.logits is not None:
            torch.index_select(self.logits[:, columns], 0, rows, out=memory[:, :width])
        for index, (inputs, weight) in enumerate(self.products):
            memory[:, :width].addmm_(inputs.index_select(0, rows), weight[columns].T, beta=int(index > 0))
        return memory


@dataclass(frozen=True, eq=False, kw_only=True)
class Divergence(Softmax):
    """A softmax whose targets are distributions: each "target" is the number of one of the teacher's rows.

    With p the teacher's and q the student's softmax at temperature T, and x the student's logits after capping::

        forward  KL = Σ p · (log p - log q)    ∂KL/∂x = (q - p) / T
        reverse  KL = Σ q · (log q - log p)    ∂KL/∂x = q · (log q - log p - KL) / T

    The loss is ``kl_weight · KL + cross_entropy_weight ·`` the base class's loss for the row's id among ``ids``.
    """

    teacher: Teacher
    reverse: bool = False
    temperature: float = 1.0
    kl_weight: float = 1.0
    ids: Tensor | None = None
    cross_entropy_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_temperature(self.temperature)

    def size(self, width: int) -> int:
        size = super().size(width)
        check_same_size(size, self.columns(width), self.teacher.vocab_size, self.teacher.columns)
        return size

    def score_(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """``[n]`` losses, and ``[n, 3]``: each row's KL, its cross-entropy and its negative log-likelihood."""
        (rows, width), start = logits.shape, 0 if self.shard is None else self.shard.start
        real = slice(start, max(min(start + width, self.size(width)), start))
        columns, device = self.columns(width), logits.device
        chunk = rows_per_chunk(columns, device)
        block = max(_LOGITS_PER_BLOCK.get(device.type, _LOGITS_PER_BLOCK_ELSEWHERE) // columns, 1)
        parts = logits.new_zeros(rows, 3)
        for first in range(0, rows, chunk):
            taught = self.teacher.at(targets[first : first + chunk], real)
            for offset in range(0, len(taught), block):
                own = slice(first + offset, first + min(offset + block, len(taught)))
                of_block = None if weights is None else weights[own]
                self._score_block_(logits[own], taught[offset : offset + block], targets[own], of_block, parts[own])
            del taught  # before the next is made
        return self._losses(parts), parts

    def score_by_kernel_(
        self, logits: Tensor, width: int, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        options = self._kernel_options(width)._replace(
            cross_entropy_weight=self.cross_entropy_weight,
            teacher_softcap=self.teacher.softcap,
            temperature=self.temperature,
            kl_weight=self.kl_weight,
            reverse=self.reverse,
        )
        # The teacher's padding is multiplied too, since a product is fastest on the round size that it makes.
        taught = self.teacher.at(targets, slice(options.start, options.start + width), logits.shape[1])
        parts = run_kernel_(
            logits, taught, None if self.ids is None else self.ids[targets], weights, options, self.shard
        )
        return self._losses(parts), parts

    def kernel_variant(self) -> Hashable:
        return (
            super().kernel_variant(),
            self.ids is None,
            self.reverse,
            self.teacher.softcap is None,
            self.teacher.dtype,
        )

    def for_trial(self, ids: Tensor, teacher_logits: Tensor) -> tuple[Softmax, Tensor]:
        softcap, own_ids = self.teacher.softcap and 5.0, None if self.ids is None else ids
        teacher = Teacher((), teacher_logits.to(self.teacher.dtype), self.vocab_size, softcap)
        trial = replace(self, teacher=teacher, ids=own_ids, temperature=1.5, kl_weight=0.75, cross_entropy_weight=0.5)
        return Softmax.for_trial(trial, ids, teacher_logits)[0], torch.arange(len(ids), device=ids.device)

    def _losses(self, parts: Tensor) -> Tensor:
        losses = self.kl_weight * parts[:, 0]
        return losses + self.cross_entropy_weight * parts[:, 1] if self.cross_entropy_weight else losses

    def _score_block_(
        self, logits: Tensor, taught: Tensor, rows: Tensor, weights: Tensor | None, parts: Tensor
    ) -> None:
        of_ids = None
        if self.ids is not None:
            factors = weights * self.cross_entropy_weight if weights is not None and self.cross_entropy_weight else None
            copy = logits.clone()
            parts[:, 1], parts[:, 2] = super().score_(copy, self.ids[rows], factors)
            of_ids = None if factors is None else copy
        teacher = torch.empty_like(logits)
        cap_(teacher[:, : taught.shape[1]].copy_(taught), self.teacher.softcap, with_slopes=False)
        parts[:, 0] = self._diverge_(logits, teacher, None if weights is None else weights * self.kl_weight)
        if of_ids is not None:
            logits.add_(of_ids)

    def _diverge_(self, student: Tensor, teacher: Tensor, weights: Tensor | None) -> Tensor:
        """Each row's KL. Given weights, the student's logits end as the gradient of Σ weights · KL."""
        slopes, shard = cap_(student, self.softcap, with_slopes=weights is not None), self.shard
        lead, other = (student, teacher) if self.reverse else (teacher, student)  # KL(lead ‖ other)
        highest = torch.stack([self.leave_out_(side, -math.inf).amax(1) for side in (lead, other)])
        for side, top in zip((lead, other), highest if shard is None else shard._all_max_(highest), strict=True):
            side.sub_(top[:, None])
            if self.temperature != 1:
                side.div_(self.temperature)
        # An id of probability 0 adds nothing, though its gap is not finite. A NaN logit still shows in the normalizer.
        gaps = (lead - other).mul_(lead.exp_()).nan_to_num_(0, math.inf, -math.inf)
        sums = torch.stack([lead.sum(1), other.exp_().sum(1), gaps.sum(1)])
        of_lead, of_other, mean_gap = sums if shard is None else shard._all_sum_(sums)
        mean_gap = mean_gap / of_lead
        if weights is not None:
            scale = weights / self.temperature
            if self.reverse:
                student.mul_(-mean_gap[:, None]).add_(gaps).mul_((scale / of_lead)[:, None])
            else:
                student.mul_((scale / of_other)[:, None]).sub_(teacher.mul_((scale / of_lead)[:, None]))
            self.leave_out_(student if slopes is None else student.mul_(slopes), 0)
        return mean_gap + (of_other / of_lead).log()


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, but is {temperature}.")


def check_same_size(size: int, columns: int, teacher_size: int | None, teacher_columns: int) -> None:
    """A teacher that states no size is taken to be padded only if it has the very columns that the student has."""
    teacher_size = teacher_size or (size if teacher_columns == columns else teacher_columns)
    if teacher_size != size:
        raise ValueError(
            f"The teacher has {teacher_size} token ids and the student {size}, but distillation needs one vocabulary. "
            "If the further columns are only padding, set `vocab_size` to the number of real ids, for both models."
        )
