"""Cross-entropy straight from the hidden states: only scored rows go through the output layer, in chunks."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.chunks import chunked_cross_entropy
from lit_loss.functional.cross_entropy import IGNORE_INDEX, in_real_columns
from lit_loss.functional.floats import at_least_float32
from lit_loss.functional.softmax import Softmax
from lit_loss.functional.targets import check_label_range
from lit_loss.functional.vocabulary import Shard

Kernel = Callable[..., Tensor]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    token_weights: Tensor | None = None,
    vocab_size: int | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    shard: Shard | None = None,
    chunk_size: int | None = None,
    kernel: Kernel | None = None,
) -> Tensor:
    """The weighted sum of the tokens' cross-entropies, computed from hidden states in chunks, in float32 or wider.

    The loss is that of :func:`token_cross_entropy` on ``hidden @ weight.T + bias``. The gradients are made in the same
    pass, which takes three matrix products where recomputing takes four. There are no second derivatives.

    Args:
        hidden: ``[..., H]``, the inputs of the output layer.
        weight: ``[columns, H]``, the output layer's weight.
        targets: ``[...]`` token ids, with -100 where nothing is scored. They are read on the host, so leaving them
            there saves a wait for the GPU.
        token_weights: A factor of either sign for each token's loss, as ``[...]`` or a shape that broadcasts to it. By
            default 1.
        vocab_size: The number of token ids. Any further columns are padding, and get no probability or gradient. By
            default, all columns are ids.
        bias: ``[columns]``, the output layer's bias.
        softcap: Turns each logit x into ``softcap · tanh(x / softcap)``, as in Gemma 2.
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        z_loss: The coefficient of each token's squared log-normalizer, which is the logsumexp of its logits.
        shard: A ``lit_loss.VocabShard``, if ``weight`` and ``bias`` are this rank's part of the columns.
        chunk_size: The most rows whose logits exist at once. For 50,000 columns the default is 512 on a CPU and
            about 8,000 on a GPU in half precision, and it is lower for more columns.
        kernel: A function to use in place of ours: ``kernel(hidden, weight, targets)`` returns the scored rows'
            negative log-likelihoods. It also gets ``bias`` and ``softcap`` by name, where there are any.

    >>> hidden, weight, targets = torch.ones(3, 4), torch.zeros(16, 4), torch.tensor([3, -100, 7])
    >>> (linear_cross_entropy(hidden, weight, targets, vocab_size=10) / 2).exp().round().item()
    10.0
    """
    softmax = Softmax(vocab_size, None, softcap, label_smoothing, z_loss, shard)
    places, rows, ids = _scored_rows(hidden, weight, bias, targets, softmax)
    if token_weights is None:
        weights = torch.ones_like(ids)
    else:
        weights = weights_of(token_weights.to(hidden.device, non_blocking=True), targets.shape, "targets")[places]
    return score_rows(rows, weight, bias, ids, softmax, weights=weights, chunk_size=chunk_size, kernel=kernel)[0]


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab_size: int | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    shard: Shard | None = None,
    chunk_size: int | None = None,
    kernel: Kernel | None = None,
) -> Tensor:
    """Each target's log-probability as ``[...]``, and 0 where it is -100. For a loss that is not a weighted sum.

    The arguments are those of :func:`linear_cross_entropy`. The backward pass recomputes each chunk's logits.

    >>> linear_log_probs(torch.ones(2, 4), torch.zeros(4, 4), torch.tensor([3, -100])).exp().tolist()
    [0.25, 1.0]
    """
    softmax = Softmax(vocab_size, softcap=softcap, shard=shard)
    places, rows, ids = _scored_rows(hidden, weight, bias, targets, softmax)
    nll, _ = score_rows(rows, weight, bias, ids, softmax, chunk_size=chunk_size, kernel=kernel)
    return nll.new_zeros(targets.numel()).index_put((places,), -nll).view(targets.shape)


def score_rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softmax: Softmax,
    *,
    weights: Tensor | None = None,
    adapters: Sequence[tuple[Tensor, Tensor]] = (),
    chunk_size: int | None = None,
    kernel: Kernel | None = None,
) -> tuple[Tensor, Tensor]:
    """What ``chunked_cross_entropy`` gives for ``[n, H]`` rows that are all scored. It reads no value on the host.

    Each of ``adapters`` is a further pair of inputs and weight, whose product is added to the logits.
    """
    if kernel is None:
        products = [*products_of(hidden, weight, bias), *adapters]
        return chunked_cross_entropy(products, targets, softmax, weights=weights, chunk_size=chunk_size)

    check_kernel(softmax)
    rows = len(targets)
    for inputs, factor in adapters:
        hidden, weight = torch.cat([hidden, inputs.to(hidden)], 1), torch.cat([weight, factor.to(weight)], 1)
    if not rows:  # not every kernel takes none, and ZeRO-3 needs the same graph on every rank
        hidden, targets = F.pad(hidden, (0, 0, 0, 1)), F.pad(targets, (0, 1))
    size, gap = softmax.size(len(weight)), softmax.without

    def real_rows(values: Tensor) -> Tensor:
        values = values if size == len(values) else values[:size]
        return values if gap is None or gap >= size else torch.cat([values[:gap], values[gap + 1 :]])

    weight, options = real_rows(weight), {"bias": bias if bias is None else real_rows(bias), "softcap": softmax.softcap}
    targets = in_real_columns(targets, len(weight), without=gap)
    nll = kernel(hidden, weight, targets, **{name: value for name, value in options.items() if value is not None})
    if not isinstance(nll, Tensor) or nll.shape != targets.shape:
        got = f"shape {tuple(nll.shape)}" if isinstance(nll, Tensor) else f"a {type(nll).__name__}"
        raise ValueError(f'The kernel must give one loss for each of {len(targets)} rows, not {got}: reduction="none".')
    nll = at_least_float32(nll[:rows])
    return nll if weights is None else (nll * weights.to(nll.dtype)).sum(), nll.detach()


def check_kernel(softmax: Softmax) -> None:
    """Refuse what cannot be made of negative log-likelihoods alone."""
    if softmax.label_smoothing or softmax.z_loss or softmax.shard is not None:
        raise ValueError(
            "A kernel gives plain negative log-likelihoods over the whole vocabulary, so it does not go with "
            "label_smoothing, z_loss or a sharded vocabulary. Leave out either."
        )


def products_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor]]:
    """The pairs of inputs and weight whose products add up to a layer's logits."""
    return [(hidden, weight), *([] if bias is None else [(hidden.new_ones(len(hidden), 1), bias[:, None])])]


def weights_of(token_weights: Tensor | None, shape: torch.Size, kind: str) -> Tensor:
    """A flat weight for each position of this shape."""
    weights = torch.ones((), device="cpu") if token_weights is None else token_weights
    sizes = zip(weights.shape[::-1], shape[::-1], strict=False)
    if weights.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"token_weights has shape {tuple(weights.shape)}, but the {kind} have shape {tuple(shape)}.")
    return weights.expand(shape).flatten()


def check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None, positions: torch.Size, names: str) -> None:
    """Refuse an output layer that does not fit its inputs, or that is only this rank's part."""
    if weight.ndim != 2 or hidden.shape != (*positions, weight.shape[1]):
        raise ValueError(
            f"{names} must have shapes [..., H], [columns, H] and [...], but have "
            f"{tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(positions)}. "
            "Under ZeRO-3 a weight is empty outside its module's forward: define `output_head` for the mixin instead."
        )
    if any(hasattr(tensor, "device_mesh") for tensor in (hidden, weight, bias)):
        raise TypeError(
            "A DTensor holds one rank's part. Define `output_head` for the mixin, which also gathers a weight that "
            "FSDP has sharded. For cross-entropy, you can pass `weight.to_local()` with shard=lit_loss.VocabShard(...)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [{len(weight)}], one for each column, but has {tuple(bias.shape)}.")


def _scored_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax
) -> tuple[Tensor, Tensor, Tensor]:
    """The scored positions' flat indices, hidden states and targets."""
    check_layer(hidden, weight, bias, targets.shape, "hidden, weight and targets")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise ValueError(f"targets must hold integer token ids, but is {targets.dtype}.")
    ids = targets.flatten().cpu().long()
    places = (ids != IGNORE_INDEX).nonzero()[:, 0]
    ids = ids[places]
    if len(ids):
        check_label_range(int(ids.min()), int(ids.max()), softmax.size(len(weight)))
    places, ids = (part.to(hidden.device, non_blocking=True) for part in (places, ids))
    rows = hidden.reshape(-1, hidden.shape[-1])
    return places, rows if len(places) == len(rows) else rows.index_select(0, places), ids
