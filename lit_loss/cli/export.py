"""``lit-loss export``."""

import argparse
import inspect
from pathlib import Path

from lit_loss.cli.errors import saving
from lit_loss.cli.saved_run import SavedRun, add_checkpoint_arguments, run_command
from lit_loss.data.chats.choice import save_chosen_template
from lit_loss.models.hugging_face.export import DTYPES
from lit_loss.models.pretrained import PretrainedModule


def main(args: list[str]) -> None:
    """Write a checkpoint of a pretrained module as a folder that ``from_pretrained`` loads."""
    parser = argparse.ArgumentParser("lit-loss export", description=main.__doc__)
    add_checkpoint_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="a folder that is new or empty")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapters alone, instead of merging them")
    parser.add_argument("--dtype", choices=DTYPES, help="default: the one that the model was loaded in")
    print(f"Exported: {run_command(parser, args, _export)}")


def _export(options: argparse.Namespace) -> Path:
    if options.output.is_dir() and any(options.output.iterdir()):
        raise ValueError(f"{options.output} is not empty. Name a new folder.")
    run = SavedRun(options)
    module = run.module()
    if not callable(save := getattr(module, "save_pretrained", None)):
        raise ValueError(f"{type(module).__name__} is no Hugging Face model: it has no `save_pretrained`.")
    if options.tokenizer_name is not None and not (isinstance(module, PretrainedModule) and run.names_tokenizer):
        raise ValueError("--tokenizer_name needs a pretrained module that was trained on a TextDataModule.")
    arguments = ({"merge_lora": False} if options.adapter else {}) | ({"dtype": options.dtype} if options.dtype else {})
    try:
        inspect.signature(save).bind(options.output, **arguments)
    except TypeError as error:
        raise ValueError(f"`{type(module).__name__}.save_pretrained` can't do what was asked: {error}.") from None
    # A user's own module knows nothing of the data. It is built first, so that a refusal leaves no folder behind.
    data = run.data() if not isinstance(module, PretrainedModule) and run.has_chat_template else None
    with saving(options.output):
        save(options.output, **arguments)
        save_chosen_template(data, options.output)
    return options.output
