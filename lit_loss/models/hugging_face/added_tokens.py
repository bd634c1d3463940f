"""Making room in a model for tokens that it was not trained with."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.models.hugging_face.adapters import adapted_again, base_name, has_adapters
from lit_loss.models.hugging_face.loading import Stored
from lit_loss.strategies.weights.unread import Read, Unread

_PLACEHOLDERS = ("image_token", "audio_token", "video_token")  # a text model's tokenizer may list them beyond its rows
_ROWS_AT_ONCE = 1024


def extends(vocabulary: Mapping[str, int], own: Mapping[str, int]) -> bool:
    return own.items() <= vocabulary.items()


def added_ids(net: Any, tokenizer: Any, vocabulary: Mapping[str, int]) -> list[int]:
    """Those of ``vocabulary`` that the model's own ``tokenizer`` lacks, or that its embedding has no row for."""
    own, rows = tokenizer.get_vocab(), embedded_ids(net)
    unused = {tokenizer.special_tokens_map.get(name) for name in _PLACEHOLDERS}
    return sorted(i for token, i in vocabulary.items() if token not in own or (i >= rows and token not in unused))


def embedded_ids(net: Any) -> int:
    """How many ids the embedding has a row for."""
    return _innermost(net.get_input_embeddings()).num_embeddings


def with_tokens(net: Any, ids: Sequence[int], stored: Stored, *, unpredicted_id: int | None = None) -> Any:
    """The model with a row for each id. Under LoRA these rows are trained too, but for a mask's row in the head."""
    grow_rows = partial(grow, rows=max(ids) + 1, stored=stored)
    if not has_adapters(net):
        grow_rows(net)
        return net
    return adapted_again(net, _training_rows(net, ids, unpredicted_id), grow_rows)


def without_trained_row(head: Any, unpredicted_id: int) -> Any:
    """The plain layer inside a head whose only trained row is one that the softmax leaves out. That can be fused."""
    adapter = None if head is None else head._modules.get("token_adapter")
    if adapter is None or {i for ids in adapter.token_indices.values() for i in ids} != {unpredicted_id}:
        return head
    return adapter.base_layer


def grow(net: Any, rows: int, stored: Stored) -> None:
    """A new row is the mean of the old, so it barely changes the model's predictions and is the same on every rank.

    transformers' ``resize_token_embeddings`` would read both matrices, and draw the rows on each rank.
    """
    embedding, head = net.get_input_embeddings(), net.get_output_embeddings()
    if rows <= embedding.num_embeddings:
        return
    tables = [n for n, layer in net.named_modules() if "embed_tokens_" in n and isinstance(layer, nn.Embedding)]
    if tables or type(embedding.weight) not in (nn.Parameter, Unread) or not isinstance(head, nn.Linear):
        raise ValueError(
            f"There are added tokens, but lit_loss cannot grow a {type(net).__name__}. Call its "
            "`resize_token_embeddings`, save it with the tokenizer, and name that folder as model_name."
        )
    short = {id(p): p for p in (embedding.weight, head.weight, head.bias) if p is not None and len(p) < rows}
    grown = {key: _grown(parameter, rows) for key, parameter in short.items()}
    for name, parameter in list(net.named_parameters(remove_duplicate=False)):
        if id(parameter) in grown:
            layer, _, attribute = name.rpartition(".")
            setattr(net.get_submodule(layer), attribute, grown[id(parameter)])
            if name in stored.parameters:
                stored.parameters[name] = partial(_read_grown, stored.parameters[name], rows)
    embedding.num_embeddings, head.out_features = rows, len(head.weight)
    net.config.get_text_config().vocab_size = rows
    if net.config.model_type == "llada":  # which builds its embedding by this setting
        net.config.embedding_size = rows
    for layer in net.modules():
        if isinstance(vars(layer).get("vocab_size"), int) and embedding in layer.modules():
            layer.vocab_size = rows


def _grown(parameter: Tensor, rows: int) -> Tensor:
    if not isinstance(parameter, Unread):
        return nn.Parameter(_read_grown(parameter.detach, rows), parameter.requires_grad)
    read = partial(_read_grown, parameter.read, rows)
    return Unread.of(read, (rows, *parameter.shape[1:]), parameter.dtype).as_parameter(parameter.requires_grad)


def _read_grown(read: Read, rows: int) -> Tensor:
    values = read()
    # In float64, so that the order of the sum, which depends on the machine, does not show.
    mean = sum(part.double().sum(0) for part in values.split(_ROWS_AT_ONCE)) / len(values)
    return torch.cat([values, torch.as_tensor(mean).to(values).expand(rows - len(values), *values.shape[1:])])


def _training_rows(net: Any, ids: Sequence[int], unpredicted_id: int | None) -> Any:
    """The adapters' config, with these rows trained in each of the two layers that no adapter trains already."""
    config, base = copy.deepcopy(net.active_peft_config), net.get_base_model()
    names = {id(layer): base_name(name) for name, layer in base.named_modules()}
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    given = config.trainable_token_indices or {}
    indices = dict(given) if isinstance(given, Mapping) else {names[id(embedding)]: given}
    is_tied = _innermost(embedding).weight is _innermost(head).weight
    for layer in (embedding, head):
        own = [i for i in ids if layer is embedding or i != unpredicted_id]
        if own and not (hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save")):
            name = next((key for key in indices if names[id(layer)].endswith(key)), names[id(layer)])
            indices[name] = list(dict.fromkeys([*indices.get(name, ()), *own]))
            if is_tied:  # PEFT then gives the head the same rows
                break
    config.trainable_token_indices = indices or None
    return config


def _innermost(layer: Any) -> Any:
    """The layer inside PEFT's wrappers."""
    for name in ("original_module", "base_layer"):
        layer = getattr(layer, name, layer)
    return layer
