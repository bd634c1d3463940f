"""``lit-loss verify``."""

import argparse
import contextlib
import sys
import traceback
from functools import partial
from typing import Any

from lit_loss.cli.errors import is_about_input
from lit_loss.cli.trainer_commands import TrainerCLI
from lit_loss.verification import processes
from lit_loss.verification.comparison import TIMEOUT_SECONDS, Comparison
from lit_loss.verification.subject import Subject

_ABOUT = """Runs a full window and a short one as `lit-loss fit` would, and compares the updates and the validation
values with those of the same rows as one batch. It takes all of fit's arguments, and leaves logs and checkpoints alone.
The exit status is 0 if they agree, 1 if they don't or cannot be compared, and 2 if the run itself fails."""


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-loss verify", description=_ABOUT, allow_abbrev=False)
    parser.usage = "%(prog)s [--config FILE] [arguments of fit] [options]"
    add = parser.add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--metrics", nargs="*", metavar="NAME", help="the validation values to compare; default: all that are logged")
    add("--tolerance", type=float, help="the largest relative error that passes; default: by the precision")
    add("--timeout", type=float, default=TIMEOUT_SECONDS, help="the seconds that the ranks may take")
    options, fit_arguments = parser.parse_known_args(args)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            settings = {name: getattr(options, name) for name in ("metrics", "tolerance", "timeout")}
            report = Comparison(partial(_build, fit_arguments), **settings).run(processes.on_new_ranks)
    except Exception as error:  # Python's own status would be that of a failed comparison
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_ours = frame.f_globals["__name__"].startswith("lit_loss.")
        is_refusal = isinstance(error, ValueError | OSError) and (is_ours or is_about_input(error))
        details = traceback.format_exception_only(error) if is_refusal else traceback.format_exception(error)
        parser.exit(2, "".join(details))
    print(report.to_json() if options.json else report)
    parser.exit(0 if report.ok else 1)


class _BuildingCLI(TrainerCLI):
    """Builds what ``fit`` would run, short of the Trainer and of loggers, which may create folders or connect."""

    subject: Subject

    def before_instantiate_classes(self) -> None:
        super().before_instantiate_classes()
        self.config.fit.trainer.logger, self.config.fit.trainer.profiler = False, None

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None

    def _run_subcommand(self, subcommand: str) -> None:
        self.subject = Subject(self.model, {"datamodule": self.datamodule}, dict(vars(self.config_init.fit.trainer)))


def _build(arguments: list[str]) -> Subject:
    return _BuildingCLI(args=["fit", *arguments], seed_everything_default=0, parser_kwargs={"prog": "lit-loss"}).subject
