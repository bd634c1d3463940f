"""Tasks for every layout: their modules have a fused head, a tensor-parallel plan, and attention across slices."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from lit_loss import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.models.small import SmallModule
from lit_loss.models.transformer import Transformer
from tests.harness.diffusion import MASK, Denoiser, Diffusion, TinyDenoiser
from tests.harness.tasks import LM, VOCAB, TaskModule, TinyLM, Tokens, pad


def across_slices(mix, vectors, sequence_slice):
    """``mix`` of ``[rows, length, features]``, with each feature as a head of its own."""
    if sequence_slice is None:
        return mix(vectors)
    heads = vectors.transpose(1, 2)[..., None]
    mixed = sequence_slice.attend(
        lambda q, k, v: mix(v[..., 0].transpose(1, 2)).transpose(1, 2)[..., None], *[heads] * 3
    )
    return mixed[..., 0].transpose(1, 2)


class FusedLM(LM):
    """``TinyLM``, with nothing but its vocabulary split. With 32 columns, the second shard is all padding."""

    def forward(self, input_ids, sequence_slice=None):
        return self.net.head(FusedLM.hidden_states(self, {"input_ids": input_ids, "sequence_slice": sequence_slice}))

    def hidden_states(self, batch):
        def running_mean(vectors):
            return vectors.cumsum(1) / torch.ones_like(vectors).cumsum(1)

        vectors = self.net.embedding(batch["input_ids"])
        return self.net.mix(vectors + across_slices(running_mean, vectors, batch.get("sequence_slice"))).tanh()

    def output_head(self):
        return self.net.head

    def tensor_parallel_plan(self, ranks):
        return {"net.head": ColwiseParallel(use_local_output=False)}


@dataclass
class Fused(Tokens):
    module_class: type = FusedLM
    columns: int = 16


@dataclass
class Tied(Fused):
    def build(self):
        net = TinyLM()
        net.embedding, net.mix, net.head = nn.Embedding(self.columns, 6), nn.Linear(6, 6), nn.Linear(6, self.columns)
        net.head.weight = net.embedding.weight
        return net


class TiedLM(FusedLM):
    def tensor_parallel_plan(self, ranks):
        return super().tensor_parallel_plan(ranks) | {"net.embedding": RowwiseParallel(input_layouts=Replicate())}


class FusedDenoiser(Denoiser):
    """``TinyDenoiser``, which is told the masking rate, in the same way."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, mask_rate=None, sequence_slice=None):
        batch = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        return self.net.head(self.hidden_states(batch | {"mask_rate": mask_rate, "sequence_slice": sequence_slice}))

    def hidden_states(self, batch):
        net, part = self.net, batch.get("sequence_slice")
        whole = batch if part is None else part.whole
        shares, positions = net.layout(whole["input_ids"], whole.get("attention_mask"), whole.get("position_ids"))
        hidden = net.embedded(
            batch["input_ids"], positions if part is None else part.take(positions), batch["mask_rate"]
        )
        for layer in net.layers:
            mixed = across_slices(lambda vectors: shares.to(vectors.dtype) @ vectors, hidden, part)
            hidden = (2 * layer(torch.cat([hidden, mixed], -1))).tanh()
        return 3 * hidden

    output_head, tensor_parallel_plan = FusedLM.output_head, FusedLM.tensor_parallel_plan


@dataclass
class FusedDiffusion(Diffusion):
    module_class: type = FusedDenoiser
    is_timed: bool = True

    def build(self):
        return TinyDenoiser(is_timed=self.is_timed, has_bias=False)


class _Shipped(TaskModule, SmallModule):
    pass


class ShippedLM(TokenLossMixin, _Shipped):
    def __init__(self, task):
        super().__init__(task, shift=True, vocab_size=VOCAB, **task.options)


@dataclass
class ShippedTokens(Tokens):
    """The shipped transformer. Its 64 columns leave a second shard with nothing but padding."""

    module_class: type = ShippedLM
    learning_rate: float = 1.0
    collate: object = pad

    def build(self):
        return Transformer(vocab_size=VOCAB, width=16, layers=2, heads=4)


class ShippedDenoiser(MaskedDiffusionMixin, _Shipped):
    def __init__(self, task):
        super().__init__(task, mask_token_id=MASK, vocab_size=VOCAB, **task.options)


class _IgnoresRate(Transformer):
    def forward(self, input_ids, attention_mask=None, position_ids=None, extra=None, **options):
        sequence_slice = None if isinstance(extra, torch.Tensor) else extra
        return super().forward(input_ids, attention_mask, position_ids, sequence_slice, **options)


@dataclass
class ShippedDiffusion(Diffusion):
    module_class: type = ShippedDenoiser

    def build(self):
        return _IgnoresRate(vocab_size=VOCAB, width=16, layers=2, heads=4, is_causal=False, extra_ids=1)
