"""The ``lit-loss`` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from lit_loss.cli import evaluate, export, generate, preview, verify
from lit_loss.cli.errors import is_about_input
from lit_loss.cli.trainer_commands import TrainerCLI

_NOT_THE_USERS_DOING = (".*`tensorboardX` has been removed", r".*`isinstance\(treespec, LeafSpec\)` is deprecated")
_ABOUT = (
    "Trains and evaluates a model. `lit-loss preview` shows a run's data, and `lit-loss verify` checks it against one "
    "batch. "
    "For a checkpoint there are also `lit-loss generate`, `lit-loss evaluate` and `lit-loss export`."
)
_OWN_COMMANDS = {
    "preview": preview.main,
    "verify": verify.main,
    "generate": generate.main,
    "evaluate": evaluate.main,
    "export": export.main,
}


def main(args: Sequence[str] | None = None) -> None:
    """Run a subcommand with the command line's arguments, or with ``args``."""
    if os.getcwd() not in sys.path:  # so that `class_path` finds the user's own files, as under `python -m`
        sys.path.append(os.getcwd())
    for message in _NOT_THE_USERS_DOING:
        warnings.filterwarnings("ignore", message)
    _allow_any_text_on_stdout()
    args = list(sys.argv[1:] if args is None else args)
    try:
        if args and args[0] in _OWN_COMMANDS:
            _OWN_COMMANDS[args[0]](args[1:])
        else:
            TrainerCLI(args=args, seed_everything_default=0, parser_kwargs={"prog": "lit-loss", "description": _ABOUT})
    except (ValueError, OSError, ImportError) as error:
        if not is_about_input(error):
            raise
        sys.exit(f"error: {error}")


def _allow_any_text_on_stdout() -> None:
    """A terminal gets escapes for the characters that it lacks. A file gets UTF-8, so a printed config can be read."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="backslashreplace")
        else:
            sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
