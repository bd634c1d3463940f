"""Where transformers 4.57 differs from 5. It is admitted only for denoisers whose own code was written for it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from lit_loss.data.extras import import_extra
from lit_loss.loops.compat.versions import check_version

# PEFT has announced that its 1.0 needs transformers 5.
_INSTALL_4 = 'pip install "transformers==4.57.*" "peft<1"'
_WITH_DATASETS = "Add `datasets` to that command if you use it, so that pip picks a version that fits."
_IF_DENOISER = (
    "If it is a denoiser whose code is for version 4, rename AutoModelForCausalLM to AutoModelForMaskedLM in the "
    "auto_map of its config.json, and use 4.57."
)


def is_version_4() -> bool:
    return import_extra("transformers").__version__.startswith("4.")


def check_transformers(name: str, published: dict[str, Any], *, is_own_denoiser: bool) -> None:
    """Refuse a model that the installed version can't be trusted with, by its ``config.json``, before its code runs."""
    transformers = import_extra("transformers")
    if is_version_4() and not is_own_denoiser:
        raise ImportError(
            f"{name} needs transformers 5, but {transformers.__version__} is installed. lit_loss takes 4.57 only for "
            'denoisers that come with their own code, such as LLaDA and Dream. Run pip install "transformers>=5". '
            + _WITH_DATASETS
            + (f" {_IF_DENOISER}" if "AutoModelForCausalLM" in (published.get("auto_map") or ()) else "")
        )
    if is_version_4():
        check_version(transformers, ("4.57", "5"))
    elif is_own_denoiser and str(published.get("transformers_version", "4.")).startswith("4."):
        raise ImportError(
            f"{name} comes with code that was written for transformers 4, but {transformers.__version__} is installed. "
            f"Run {_INSTALL_4}, in an environment of its own if you train other models too. {_WITH_DATASETS} "
            "If the model's code has been ported, set transformers_version in its config.json to the version that "
            "it is for."
        )


def from_pretrained(auto_class: Any, name: str, results: list[Any], **arguments: Any) -> tuple[Any, set[str]]:
    """The model, and the weights that its files lacked. ``results`` gets those of ``_load_pretrained_model``."""
    if not is_version_4():
        with _naming_old_code(name, arguments["config"]):
            net, report = auto_class.from_pretrained(name, output_loading_info=True, **arguments)
        return net, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    net = auto_class.from_pretrained(name, **arguments)  # Dream's own method fails when it is asked for the report
    _, missing, _, mismatched, *_ = results[0]
    return net, {*missing, *mismatched}


@contextmanager
def _naming_old_code(name: str, config: Any) -> Iterator[None]:
    """Code for version 4 fails on 5 with as little as ``KeyError: 'default'``."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        is_in_own_code = any(module.startswith("transformers_modules.") for module in modules)
        if not (is_in_own_code and str(config.transformers_version).startswith("4.")):
            raise
        raise ImportError(
            f"The code of {name} was written for transformers 4, and fails on 5 ({type(error).__name__}: {error}). "
            f"If transformers has this model built in, leave trust_remote_code out. {_IF_DENOISER}"
        ) from error


def declared_ties(model: Any) -> dict[str, str]:
    """For each weight that ``from_pretrained`` ties to another, the name of that one."""
    if not is_version_4():
        return model.get_expanded_tied_weights_keys(all_submodels=True)
    if not getattr(model.config, "weight_tying", model.config.tie_word_embeddings):  # LLaDA has a name of its own
        return {}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    original, *copies = (
        f"{name}.weight"
        for end in (embedding, head)
        for name, layer in model.named_modules(remove_duplicate=False)
        if layer is end
    )
    return {copied: original for copied in copies if copied != original}


@contextmanager
def saving(net: Any) -> Iterator[None]:
    """Inside, the model's generation config can be saved. Dream's does not take the arguments that 4.57 checks with."""
    config = getattr(net, "generation_config", None)
    if not is_version_4() or config is None:
        yield
        return
    with patch.object(type(config), "validate", lambda *_, **__: None):
        yield
