"""Where a pretrained model comes from, and with which arguments it is loaded."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.own_code import check_is_fit, is_own_denoiser
from lit_loss.models.hugging_face.version_4 import check_transformers

_FOR_FINDING_FILES = ("cache_dir", "force_download", "local_files_only", "proxies", "subfolder", "token")
_BY_THE_TRAINER = "The Trainer's strategy lays the model out."
_REFUSED = {
    **{name: f"Give {name} to the module itself." for name in ("attn_implementation", "revision", "trust_remote_code")},
    **dict.fromkeys(("dtype", "torch_dtype"), "Give dtype to the module itself."),
    **dict.fromkeys(("device_mesh", "distributed_config", "tp_plan", "tp_size"), _BY_THE_TRAINER),
    **dict.fromkeys(("max_memory", "offload_buffers", "offload_folder"), _BY_THE_TRAINER),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "Put it under quantization_config."),
    "config": "Give the settings that differ by their names.",
    "state_dict": "Call `module.net.load_state_dict` afterwards.",
    "adapter_kwargs": "Give the adapter as model_name.",
    "output_loading_info": "Remove it.",
}


@dataclass(frozen=True)
class Source:
    """A Hugging Face name or folder, which holds a model and its tokenizer, or else an adapter for another model."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: torch.dtype = torch.float32  # what the model was loaded in, once it is
    arguments: Mapping[str, Any] = field(default_factory=dict)  # any others of `from_pretrained`
    base: "Source | None" = None  # for an adapter, the model that it belongs to

    @classmethod
    def find(
        cls, name: str, revision: str | None, trust_remote_code: bool, arguments: Mapping[str, Any] | None
    ) -> "Source":
        source = cls(str(name), revision, trust_remote_code, arguments=checked_arguments(arguments or {}))
        if source._has("config.json") or not source._has("adapter_config.json"):
            return source
        adapter = source.adapter_config()
        for_base = {key: value for key, value in source.arguments.items() if key != "subfolder"}
        base = replace(source, name=adapter.base_model_name_or_path, revision=adapter.revision, arguments=for_base)
        return replace(source, base=base)

    @property
    def model(self) -> "Source":
        """Where the config and the weights are."""
        return self.base or self

    @property
    def file_options(self) -> dict[str, Any]:
        """The arguments with which any ``from_pretrained`` finds the files."""
        return {"revision": self.revision} | {k: v for k, v in self.arguments.items() if k in _FOR_FINDING_FILES}

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        shared = {key: value for key, value in self.arguments.items() if key in ("code_revision", "gguf_file")}
        return self.file_options | shared | {"trust_remote_code": self.trust_remote_code}

    def is_own_denoiser(self) -> bool:
        """Whether the model is a denoiser that comes with its own code. Finding out runs none of that."""
        return is_own_denoiser(self.model._published())

    def config(self) -> Any:
        """A new copy of the model's config, as it was published but for the settings among the arguments."""
        return self.config_and_arguments()[0]

    def config_and_arguments(self) -> tuple[Any, dict[str, Any]]:
        """Also the arguments for the model's ``from_pretrained``, which takes no settings beside a config."""
        model = self.model
        if published := model._published():
            check_is_fit(model.name, published)
            check_transformers(model.name, published, is_own_denoiser=is_own_denoiser(published))
        # As a setting, it would say that the stored weights are quantized already.
        given = {key: value for key, value in model.arguments.items() if key != "quantization_config"}
        config, unused = import_extra("transformers").AutoConfig.from_pretrained(
            model.name, return_unused_kwargs=True, **given | model.tokenizer_options
        )
        rest = {key: value for key, value in model.arguments.items() if key in unused or not hasattr(config, key)}
        apart = {k: v for k, v in model.arguments.items() if k in ("quantization_config", "experts_implementation")}
        return config, rest | apart | model.tokenizer_options

    def tokenizer(self) -> Any:
        holder = self.base if self.base is not None and not self._has("tokenizer_config.json") else self
        return import_extra("transformers").AutoTokenizer.from_pretrained(holder.name, **holder.tokenizer_options)

    def adapter_config(self) -> Any:
        return import_extra("peft").PeftConfig.from_pretrained(self.name, **self.file_options)

    def _published(self) -> dict[str, Any]:
        """What ``config.json`` holds. If that can't be read, loading the config will say why."""
        with suppress(ValueError):
            if (path := self._file("config.json")) is not None:
                return json.loads(Path(path).read_bytes())
        return {}

    def _has(self, filename: str) -> bool:
        return self._file(filename) is not None

    def _file(self, filename: str) -> str | None:
        with suppress(OSError):  # if the source itself is missing, loading its config will say so
            return import_extra("transformers.utils").cached_file(self.name, filename, **self.file_options)
        return None


def dtype_of(dtype: Any) -> Any:
    """The ``dtype`` argument as ``from_pretrained`` takes it."""
    if dtype is None or dtype == "auto":
        return dtype or torch.get_default_dtype()
    found = vars(torch).get(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if found not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f'dtype must be "float32", "bfloat16", "float16", "float64" or "auto", but is {dtype!r}.')
    return found


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With each config object, such as a ``BitsAndBytesConfig``, as the dict that stands for it."""
    return {
        key: json.loads(value.to_json_string(use_diff=False)) if hasattr(value, "to_json_string") else value
        for key, value in arguments.items()
    }


def checked_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(arguments.keys() & _REFUSED.keys()):
        raise ValueError(f"from_pretrained_kwargs cannot hold {name}. {_REFUSED[name]}")
    if isinstance(arguments.get("token"), str):
        raise ValueError(
            "from_pretrained_kwargs is saved in checkpoints and logs, so it cannot hold a token. Set HF_TOKEN instead."
        )
    devices = arguments.get("device_map")
    devices = {*map(str, devices.values())} if isinstance(devices, Mapping) else {str(devices)}
    if len(devices) > 1 or devices & {"auto", "balanced", "balanced_low_0", "sequential", "disk"}:
        raise ValueError(f"device_map can only name one device. {_BY_THE_TRAINER}")
    return dict(arguments)
