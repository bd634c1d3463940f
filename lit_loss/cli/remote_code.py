"""Keeping transformers from running the code in a repository that a checkpoint names."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lit_loss.cli.named_code import TRUST_FLAG
from lit_loss.patches import Patches


@contextmanager
def no_remote_code(path: Any) -> Iterator[None]:
    """transformers asks on stdin whether to run such code, and refuses instead if it may not wait for an answer."""
    with Patches() as patches:
        if find_spec("transformers") is not None:
            patches.set(import_module("transformers.dynamic_module_utils"), "TIME_OUT_REMOTE_CODE", 0)
        try:
            yield
        except ValueError as error:
            if "trust_remote_code=True" not in str(error):
                raise
            raise ValueError(
                f"{path} needs a model or tokenizer that comes with code of its own. A checkpoint alone may not run "
                "that. If you trust its source, add --config with a config that sets the model's trust_remote_code, "
                f"and {TRUST_FLAG}."
            ) from error
