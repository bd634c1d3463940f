"""What an export remembers of a diffusion model, since neither its config nor its weights say so."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any, get_args, get_type_hints

from lit_loss.data.extras import import_extra
from lit_loss.data.tokenizer import ADDED_MASK_SETTING
from lit_loss.functional.diffusion.schedules import ScheduleName
from lit_loss.functional.options import check_choice
from lit_loss.models.hugging_face.source import Source

SETTINGS_FILE = "lit_loss_diffusion.json"  # a file of its own, since a folder of adapters has no config.json

_FORMAT = 1


@dataclass(frozen=True)
class DenoiserSettings:
    """The options of ``MaskedDiffusionMixin`` that its likelihoods and samples depend on, with their defaults."""

    mask_token_id: int | None = None
    block_size: int | None = None
    shift_logits: bool = False
    canvas_length: int | None = None
    end_token_id: int | None = None
    schedule: str = "linear"
    schedule_power: float = 2.0
    seed: int = 0

    @classmethod
    def of(cls, module: object) -> "DenoiserSettings":
        values = {option.name: getattr(module, option.name) for option in fields(cls)}
        if values["schedule"] not in get_args(ScheduleName):
            warnings.warn(
                "An export can't hold a schedule of your own. Give it again when you load the folder.", stacklevel=1
            )
            del values["schedule"]
        return cls(**values)

    @classmethod
    def saved_in(cls, source: Source) -> "DenoiserSettings | None":
        """None unless the source is the export of a diffusion model, or an adapter for one."""
        try:
            path = import_extra("transformers.utils").cached_file(source.name, SETTINGS_FILE, **source.file_options)
        except OSError:
            path = None
        if path is None:
            return None if source.base is None else cls.saved_in(source.base)
        try:
            saved = dict(json.loads(Path(path).read_bytes()))
            if saved.pop("format", _FORMAT) <= _FORMAT:
                return cls(**_checked(saved))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}. Export the model again.") from None
        raise ValueError(f"{path} was written by a later version of lit_loss. Upgrade it.")

    def save_in(self, folder: Path) -> None:
        (folder / SETTINGS_FILE).write_text(json.dumps({"format": _FORMAT} | asdict(self), indent=2) + "\n", "utf-8")

    def taken_over(self, given: Mapping[str, Any], model_name: str) -> dict[str, Any]:
        """Those that a module with the ``given`` arguments takes from this export. Any disagreement is warned of.

        A given default counts as no choice, since a command line passes every option that its config leaves out.
        """
        defaults, saved = asdict(DenoiserSettings()), asdict(self)
        chosen = {name: given[name] for name, default in defaults.items() if given.get(name, default) != default}
        taken = {name: value for name, value in saved.items() if name not in chosen and value != defaults[name]}
        if changed := {name: value for name, value in chosen.items() if value != saved[name]}:
            warnings.warn(
                f"{model_name} was trained with {_listed({name: saved[name] for name in changed})}, but gets "
                f"{_listed(changed)}. Its likelihoods and samples change.",
                stacklevel=1,
            )
        # The end token's default means "the model's own", so it contradicts nothing.
        if overruled := {name: value for name, value in taken.items() if name in given and name != "end_token_id"}:
            warnings.warn(
                f"{model_name} was trained with {_listed(overruled)}, which it keeps in place of the defaults. Give "
                "the same values to confirm that, or set as_exported=False.",
                stacklevel=1,
            )
        return taken

    def name_mask_in(self, tokenizer: Any) -> None:
        """Make the mask the tokenizer's own, unless text is written with that id and must stay as it is tokenized."""
        vocabulary, mask_id = tokenizer.get_vocab(), self.mask_token_id
        if mask_id is None or mask_id == tokenizer.mask_token_id:
            return
        if mask_id in vocabulary.values():
            if getattr(token := tokenizer.added_tokens_decoder.get(mask_id), "special", False):
                tokenizer.mask_token = token.content
            return
        # The ids in between belong to rows that were trained under another tokenizer.
        unused = [_new_token(f"unused_{i}", vocabulary) for i in range(len(tokenizer), mask_id)]
        tokenizer.add_tokens(unused, special_tokens=True)
        tokenizer.add_special_tokens({"mask_token": _new_token("mask", vocabulary)})
        tokenizer.init_kwargs[ADDED_MASK_SETTING] = True
        if tokenizer.mask_token_id != mask_id:
            raise ValueError(
                f"The tokenizer gives a new mask token the id {tokenizer.mask_token_id}, but the model was trained "
                f"with {mask_id}. Add that token to a copy of the tokenizer, and give its folder as tokenizer_name."
            )


def warn_if_denoiser(source: Source) -> None:
    """For a module that will run the source causally. Blocks of 1 with shifted logits are just that."""
    saved = DenoiserSettings.saved_in(source)
    if saved is not None and (saved.block_size, saved.shift_logits) != (1, True):
        warnings.warn(
            f"{source.name} was trained as a diffusion model, but is run as a causal one here, which gives other "
            "likelihoods and samples. Load it with PretrainedDiffusionLM, unless you mean to train it back.",
            stacklevel=1,
        )


def _checked(saved: dict[str, Any]) -> dict[str, Any]:
    """An edited file could otherwise give another model without a word: a key is lost, or "false" counts as true."""
    for name, kind in get_type_hints(DenoiserSettings).items():
        if name not in saved:
            raise ValueError(f"it has no `{name}`")
        if not isinstance(saved[name], int | float if kind is float else kind):
            raise ValueError(f"`{name}` can't be {saved[name]!r}")
    # Any other string would be imported and called, and a downloaded folder may not choose code to run.
    check_choice("schedule", saved["schedule"], ScheduleName)
    return saved


def _new_token(name: str, vocabulary: Mapping[str, int]) -> str:
    spellings = (f"<|{name}_{number}|>" if number else f"<|{name}|>" for number in count())
    return next(spelling for spelling in spellings if spelling not in vocabulary)


def _listed(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
