"""Train a tiny random version of every causal architecture in the installed transformers, padded and packed.

    python -m scripts.sweep_architectures                 # all of them, and rewrite the table in the manual
    python -m scripts.sweep_architectures llama bloom     # only these, and print what was found

It fails if any update differs from the model's own on single rows without having been refused.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

from tests.harness.architectures import (
    EXACT,
    LAYOUTS,
    REFUSED,
    WRONG,
    Finding,
    findings_of,
    own_loss_and_gradient,
    text_rows,
)
from tests.harness.tiny import save_tiny

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
START, END = "<!-- The sweep writes from here. -->", "<!-- The sweep writes up to here. -->"
MOST_BYTES, MOST_SECONDS = 4 * 2**30, 90
UNBUILT = "not built"
# Short forms of lit_loss's messages, by a phrase of each.
CAUSES = {
    "is not causal": "not causal",
    "encoder-decoder": "an encoder-decoder",
    "tokens alone": "does not run on tokens alone",
    "loss of its own": "its own loss has further terms",
    "balances its experts": "another load-balancing loss",
    "no routers": "routers of an unusual kind",
    "one row change": "rows affect each other",
    "when it is padded": "padding changes a row",
    "in a pack than alone": "a document differs in a pack",
    "one document change": "documents affect each other",
    "far into a pack": "a token's column matters",
    "draws random numbers": "noise stays on, with a warning",
}


def examine(architecture):
    """The finding for each layout."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_tiny(folder, architecture)
        except Exception as error:
            return dict.fromkeys(LAYOUTS, Finding(UNBUILT, described(error)))
        rows = [row | token_types(architecture, row) for row in text_rows()]
        try:
            expected = own_loss_and_gradient(folder, rows)
        except Exception as error:  # with nothing to compare with, only a refusal counts
            with suppress(Exception):
                found = findings_of(folder, rows, None)
                if all(one.outcome == REFUSED for one in found.values()):
                    return found
            return dict.fromkeys(LAYOUTS, Finding(UNBUILT, described(error)))
        return findings_of(folder, rows, expected)


def token_types(architecture, row):
    """What the model's processor adds to plain text, where the model cannot train without it."""
    is_answer = (row["labels"] != -100).long()
    types = {"paligemma": {"token_type_ids": is_answer}, "molmo2": {"mm_token_type_ids": 0 * is_answer}}
    return types.get(architecture, {})


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def examine_within_limits(architecture):
    """In a process of its own, since a size that was not shrunk can take all the memory there is."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
        try:
            sender.send(examine(architecture))
        except Exception as error:  # an error without a cause counts against us
            traceback.print_exc(-3)
            sender.send(dict.fromkeys(LAYOUTS, Finding(WRONG, described(error))))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return dict.fromkeys(LAYOUTS, Finding(UNBUILT, f"It needs over {MOST_SECONDS} s, or crashes."))
    finally:
        process.join()


def summary(finding):
    if finding.outcome != REFUSED:
        return finding.outcome
    return f"{REFUSED}: {next((short for phrase, short in CAUSES.items() if phrase in finding.detail), finding.detail)}"


def table(findings):
    groups = defaultdict(list)
    for architecture, by_layout in findings.items():
        right, left, packed = map(summary, by_layout.values())
        groups[right if right == left else f"right {right}, left {left}", packed].append(architecture)
    errors = [float(one.detail) for each in findings.values() for one in each.values() if one.outcome == EXACT]
    lines = [
        f"These are the {len(findings)} architectures of transformers {transformers.__version__}. Where an update is "
        f"exact, its largest relative error is {max(errors):.0e}.",
        "",
        "| Padded | Packed | Count | Model types |",
        "|---|---|---|---|",
    ]
    ranked = sorted(groups.items(), key=lambda item: (UNBUILT in item[0], item[0][0] != EXACT, -len(item[1])))
    lines += [f"| {padded} | {packed} | {len(names)} | {', '.join(names)} |" for (padded, packed), names in ranked]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", help="model types, such as llama")
    chosen = parser.parse_args().architectures
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    examine("llama")  # so that what it imports is not imported again in each process
    findings = {}
    for architecture in chosen or sorted(known):
        found = findings[architecture] = examine_within_limits(architecture)
        parts = (summary(one) if one.outcome == REFUSED else f"{one.outcome} ({one.detail})" for one in found.values())
        print(f"{architecture}: {'; '.join(dict.fromkeys(parts))}", flush=True)
    if not chosen:
        before, rest = PAGE.read_text().split(START)
        PAGE.write_text(f"{before}{START}\n{table(findings)}\n{END}{rest.split(END)[1]}")
    sys.exit(any(one.outcome == WRONG for each in findings.values() for one in each.values()))


if __name__ == "__main__":
    main()
