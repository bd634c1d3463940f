"""Exact likelihoods from a single forward pass, which also says whether each token is the likeliest."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from lit_loss.evaluation.batching import Batcher, padded
from lit_loss.evaluation.decoding import Module
from lit_loss.evaluation.prompting import Ids
from lit_loss.evaluation.scoring import Estimate, Pair
from lit_loss.functional.cross_entropy import in_real_columns, real_columns
from lit_loss.functional.floats import at_least_float32, widest
from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.probe.mixin import probe_for_sampling
from lit_loss.network.inference import Prompts, evaluating
from lit_loss.network.outputs import Outputs, check_labels
from lit_loss.network.view import Network, overrides

_POSITIONS_AT_ONCE = 512  # whose logits are held together


def scored_in_one_pass(module: Module, pairs: Iterable[Pair]) -> set[Pair]:
    """Those that can be. For a denoiser they are answers of one token, and any answer if it predicts as a causal model.

    The bound of a network that is told the masking rate is a mean over rates, so one pass never gives it.
    """
    if not isinstance(module, MaskedDiffusionMixin):
        return set(pairs)
    if Network(module).receives("mask_rate") or overrides(module, "log_likelihood", "generate"):
        return set()
    is_causal = module.block_size == 1 and module.shift_logits
    return {pair for pair in pairs if is_causal or len(pair.continuation) == 1}


def exact_scores(module: Module, pairs: Iterable[Pair], batcher: Batcher) -> dict[Pair, tuple[Estimate, bool]]:
    """Each pair's log-likelihood, and whether each of its tokens is the likeliest.

    The network never reads a pair's last token, so answers of one token to the same question share a row.
    """
    blank = (module.mask_token_id,) if isinstance(module, MaskedDiffusionMixin) else ()
    readers: dict[Ids, list[Pair]] = defaultdict(list)
    for pair in set(pairs):
        readers[pair.row[:-1] + blank].append(pair)
    scores = {}
    with evaluating(module):
        for rows in batcher(readers, "Scoring", len):
            members = [(index, pair) for index, row in enumerate(rows) for pair in sorted(readers[row])]
            sizes = [len(pair.continuation) for _, pair in members]
            parts = (part.split(sizes) for part in _token_scores(module, rows, members))
            for (_, pair), log_probs, is_likeliest in zip(members, *parts, strict=True):
                scores[pair] = Estimate(log_probs.sum().item()), bool(is_likeliest.all())
    return scores


def _token_scores(module: Module, rows: list[Ids], members: list[tuple[int, Pair]]) -> tuple[Tensor, Tensor]:
    """For each token of the pairs, which are given with their rows: its log-probability, and whether it is the top."""
    prompts, device = Prompts(*padded(rows), 0, 0, 0, None), module.device
    if isinstance(module, MaskedDiffusionMixin):
        outputs, shift = _denoised(module, prompts), int(module.shift_logits)
    else:
        outputs, shift = _predicted(module, prompts), 1
    listed = [(row, *at) for row, pair in members for at in enumerate(pair.continuation, len(pair.context) - shift)]
    in_rows, columns, tokens = torch.tensor(listed, device="cpu").T
    indices = outputs.at(in_rows, columns)
    log_probs, is_likeliest = [], []
    for index, wanted in zip(indices.split(_POSITIONS_AT_ONCE), tokens.split(_POSITIONS_AT_ONCE), strict=True):
        logits, softmax = outputs.local_logits(index.to(device, non_blocking=True))
        check_labels(None, torch.stack(wanted.aminmax()), softmax.size(logits.shape[1]))
        logits = at_least_float32(real_columns(logits, softmax.vocab_size, softmax.without))
        wanted = in_real_columns(wanted, logits.shape[1], softmax.without).to(device, non_blocking=True)
        log_probs.append(logits.gather(1, wanted[:, None])[:, 0] - logits.logsumexp(1))
        is_likeliest.append(logits.argmax(1) == wanted)
    return widest(torch.cat(log_probs).cpu()), torch.cat(is_likeliest).cpu()


def _predicted(module: Module, prompts: Prompts) -> Outputs:
    network = Network(module)
    batch_of = prompts.batcher(network, {}, module.device, sees_padding=False, may_fuse=True)
    outputs = network.run(batch_of(prompts.ids), None)
    outputs.check_shape(prompts.ids.shape)
    return outputs


def _denoised(module: MaskedDiffusionMixin, prompts: Prompts) -> Outputs:
    """The pass with which sampling would fill in each row's last token."""
    module._check_options()
    denoising = Denoising(module, prompts, {}, None, module.device)
    probe_for_sampling(module, prompts, {}, may_fuse=True)
    return denoising.predict(prompts.ids, torch.ones_like(prompts.ids), denoising.masked).outputs
