"""Writing a trained model as a folder that ``from_pretrained`` loads."""

import copy
from pathlib import Path
from typing import Any

import torch

from lit_loss.data.chats.choice import save_chosen_template
from lit_loss.models.hugging_face.noise import Silenced, restored
from lit_loss.models.hugging_face.source import Source
from lit_loss.parallel.placement import is_sharded


def export(net: Any, folder: str | Path, *, source: Source, silenced: Silenced, data: Any, merge_lora: bool) -> None:
    if is_sharded(net):
        raise RuntimeError(
            "Under ZeRO-3 or FSDP no rank has the weights. Save a checkpoint, and run `lit-loss export`."
        )
    if Path(folder).is_file():
        raise FileExistsError(f"{folder} is a file. Name a folder.")
    has_lora = hasattr(net, "merge_and_unload")
    if not (merge_lora or has_lora):
        raise ValueError("The module has no LoRA adapters to write alone.")
    net = _merged(net) if merge_lora and has_lora else net
    with restored(net.config, silenced):
        net.save_pretrained(folder)
    source.tokenizer().save_pretrained(folder)
    save_chosen_template(data, folder)


def _merged(adapted: Any) -> Any:
    """A copy with the adapters in its weights. Where one sits on a tied matrix, the other end must not get it too."""
    adapted = copy.deepcopy(adapted)
    layers = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if (embedding, head) != layers and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False
    return adapted.merge_and_unload()
