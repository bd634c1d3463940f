"""What the modules around the shipped transformer share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from lit_loss.functional.softmax import capped
from lit_loss.models.optimizer import OptimizedModule
from lit_loss.models.transformer import Transformer
from lit_loss.network.cache import CACHE_KEY, KeyValueCache
from lit_loss.network.view import is_ours
from lit_loss.parallel.sequence import SequenceSlice


class SmallModule(OptimizedModule):
    """Holds the transformer as ``net``, with a fused output layer, for any layout."""

    net: Transformer
    head_softcap: float | None  # the mixin's option

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        sequence_slice: SequenceSlice | None = None,
        *,
        key_value_cache: KeyValueCache | None = None,
    ) -> Tensor:
        logits = self.net(input_ids, attention_mask, position_ids, sequence_slice, **_if_given(key_value_cache))
        return capped(logits, self.head_softcap)

    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor:
        inputs = (batch.get(key) for key in ("attention_mask", "position_ids", "sequence_slice"))
        return self.net(batch["input_ids"], *inputs, with_head=False, **_if_given(batch.get(CACHE_KEY)))

    def _why_net_has_no_cache(self) -> str | None:
        return None if is_ours(self.net.forward) else "its `net` is not the shipped transformer"

    def _reads_visibility(self) -> bool:
        return is_ours(type(self.net).forward)

    def output_head(self) -> nn.Module:
        return self.net.head

    def tensor_parallel_plan(self, ranks: int) -> dict[str, ParallelStyle]:
        return {f"net.{name}": style for name, style in self.net.tensor_parallel_plan(ranks).items()}


def _if_given(cache: KeyValueCache | None) -> dict[str, KeyValueCache]:
    """A ``net`` that the user has put in the transformer's place need not know the argument."""
    return {} if cache is None else {CACHE_KEY: cache}
