"""Writing a trained model as a folder that ``from_pretrained`` loads."""

import copy
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lit_loss.data.extras import import_extra
from lit_loss.data.text_format import TextFormat
from lit_loss.models.hugging_face.decoding import end_ids_of
from lit_loss.models.hugging_face.denoiser_settings import SETTINGS_FILE, DenoiserSettings
from lit_loss.models.hugging_face.merging import plain_copy
from lit_loss.models.hugging_face.noise import Silenced, restored
from lit_loss.models.hugging_face.source import Source
from lit_loss.models.hugging_face.version_4 import saving
from lit_loss.parallel.placement import is_sharded

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}

_SHARD_SIZE = "5GB"  # safetensors may hold a whole file in memory while it writes
# An earlier export's files, which `from_pretrained` might read in place of the new ones.
_OUTDATED = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.(jinja|json)")
# These change the frozen weights in a way that PEFT does not repeat when it loads the adapters.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "loftq", "lora_ga")


def export(
    net: Any,
    folder: str | Path,
    *,
    source: Source,
    silenced: Silenced,
    text: TextFormat | None,
    denoiser: DenoiserSettings | None,
    merge_lora: bool,
    dtype: torch.dtype | str | None,
) -> None:
    """``text`` is None where the module was trained from a user's own loader, or not at all."""
    folder, asked = Path(folder), _checked_dtype(dtype)
    if is_sharded(net):
        raise RuntimeError(
            "Under ZeRO-3 or FSDP no rank has the weights. Save a checkpoint, and run `lit-loss export`."
        )
    if not merge_lora:
        _check_adapters_suffice(net)
    _check_folder(folder, merge_lora=merge_lora)
    tokenizer = _tokenizer(source, text)
    with _staged(folder) as (files, scratch), saving(net):
        if merge_lora:
            with restored(net.config, silenced):
                model = plain_copy(net, asked or source.dtype, scratch)
            model.generation_config = _generation_config(net, text)
            _name_end_token(model.config.get_text_config(), text)
            _warn_if_no_auto_class_loads(model, source)
            model.save_pretrained(files, max_shard_size=_SHARD_SIZE)
        else:
            # PEFT would ask the hub whether the embedding has grown, and assume that it has not where that fails.
            has_grown = _vocab_size(net.config) != _vocab_size(source.config())
            state = _with_trained_weights_in(net, asked)
            net.save_pretrained(files, state_dict=state, save_embedding_layers=has_grown or "auto")
            if net.can_generate():
                _generation_config(net, text).save_pretrained(files)
        # Both write the chat template, and the later wins. A user's own loader will have used the processor's.
        writers = [*_processors(net, source), tokenizer]
        if denoiser is not None:
            denoiser.save_in(files)
            denoiser.name_mask_in(tokenizer)
        is_changed = denoiser is not None or (text is not None and text.chat_template)
        for writer in writers if is_changed else reversed(writers):
            writer.save_pretrained(files)


def _checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in DTYPES:
        raise ValueError(f"An export's dtype must be one of {', '.join(DTYPES)}, but is {dtype!r}.")
    return DTYPES.get(name)


def _check_folder(folder: Path, *, merge_lora: bool) -> None:
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Name a folder.")
    if (other := folder / ("adapter_config.json" if merge_lora else "config.json")).exists():
        raise FileExistsError(
            f"{other} exists. From a folder with both a model and adapters, `from_pretrained` would add the adapters "
            "to that model. Name another folder."
        )


def _check_adapters_suffice(net: Any) -> None:
    if not hasattr(net, "active_peft_config"):
        raise ValueError("The module has no LoRA adapters to write alone.")
    lora, advice = net.active_peft_config, "Export the merged model."
    if str(lora.init_lora_weights).startswith(_UNREPEATABLE_INITS):
        raise ValueError(f"init_lora_weights={lora.init_lora_weights!r} has changed the frozen weights too. {advice}")
    for name, weight in net.named_parameters():
        is_written = net.active_adapter in name.split(".") or (lora.bias != "none" and name.endswith("bias"))
        if weight.requires_grad and not is_written:
            raise ValueError(f"{name} is trained, but is no part of the adapters. {advice}")


def _warn_if_no_auto_class_loads(model: Any, source: Source) -> None:
    is_part = type(model.config) is not type(source.config())
    if is_part and type(model.config) not in import_extra("transformers").MODEL_FOR_CAUSAL_LM_MAPPING:
        warnings.warn(
            f"The export is the text part of {source.name}, which AutoModelForCausalLM does not load alone. Use "
            f"`{type(model).__name__}.from_pretrained`, or train with multimodal=True.",
            stacklevel=1,
        )


def _vocab_size(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _with_trained_weights_in(net: Any, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """PEFT picks the adapters out of this."""
    # With a grown embedding PEFT would also write the tied head's copy of the trained rows, which it cannot load.
    tied = [name for name, layer in net.named_modules() if getattr(layer, "tied_adapter", None)]
    copies = tuple(f"{name}.trainable_tokens_delta." for name in tied if name.endswith(".token_adapter"))
    trained = {name for name, weight in net.named_parameters(remove_duplicate=False) if weight.requires_grad}
    return {
        name: values.to(dtype) if dtype and name in trained else values
        for name, values in net.state_dict().items()
        if not name.startswith(copies)
    }


def _tokenizer(source: Source, text: TextFormat | None) -> Any:
    if text is None:
        return source.tokenizer()
    is_own = text.tokenizer_name == source.name
    load = import_extra("transformers").AutoTokenizer.from_pretrained
    try:
        tokenizer = source.tokenizer() if is_own else load(text.tokenizer_name)
    except OSError as error:
        raise OSError(f"The export needs the tokenizer that was trained with, {text.tokenizer_name}: {error}") from None
    text.check_vocabulary(tokenizer.get_vocab())
    tokenizer.chat_template = text.chat_template
    return tokenizer


def _processors(net: Any, source: Source) -> list[Any]:
    """That of a model that also takes images or sound, if its source has one."""
    transformers = import_extra("transformers")
    if net.config.get_text_config() is net.config:
        return []
    try:
        processor = transformers.AutoProcessor.from_pretrained(source.model.name, **source.model.tokenizer_options)
    except (OSError, ValueError, ImportError) as error:
        warnings.warn(f"The export has no processor, since that of {source.name} does not load: {error}", stacklevel=1)
        return []
    return [processor] if isinstance(processor, transformers.ProcessorMixin) else []


def _generation_config(net: Any, text: TextFormat | None) -> Any:
    config = copy.deepcopy(getattr(net, "generation_config", None))
    if config is not None and text is not None:
        ids = end_ids_of(net, text)
        config.eos_token_id = ids if len(ids) > 1 else ids[0]
    return config


def _name_end_token(config: Any, text: TextFormat | None) -> None:
    """For servers and converters that read no generation config."""
    own = getattr(config, "eos_token_id", None)
    if text is not None and own is not None and text.end_ids[0] not in (own if isinstance(own, list) else [own]):
        config.eos_token_id = text.end_ids[0]


@contextmanager
def _staged(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Two folders on the same disk. The first one's files move to ``folder`` once all are written."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".unfinished-", dir=folder, ignore_cleanup_errors=True) as scratch:
            (files := Path(scratch, "files")).mkdir()
            yield files, Path(scratch)
            for old in folder.iterdir():
                if _OUTDATED.fullmatch(old.name) or old.name == SETTINGS_FILE:
                    old.unlink()
            for file in list(files.iterdir()):
                if file.is_dir():
                    shutil.copytree(file, folder / file.name, dirs_exist_ok=True)
                else:
                    file.replace(folder / file.name)
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
