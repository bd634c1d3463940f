"""``lit-loss generate``."""

import argparse
import pkgutil
import re
import sys
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, cast, get_args

import torch

from lit_loss.cli.saved_run import SavedRun, add_checkpoint_arguments, available_device, run_command
from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.choice import chosen_template
from lit_loss.data.text_format import TextFormat
from lit_loss.data.tokenizer import HuggingFaceTokenizer, Tokenizer, tokenizer_of
from lit_loss.functional.diffusion.own_sampler import Sampler, SamplingStep
from lit_loss.functional.diffusion.unmasking import SamplerName
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.mixins.diffusion.sampling import can_draw
from lit_loss.models.hugging_face.decoding import end_ids_of
from lit_loss.models.pretrained import PretrainedModule

_BLANK = re.compile(r"\[MASK(?:\*(\d+))?\]")
_DIFFUSION_OPTIONS = ("sampler", "steps", "threshold", "block_size")
_SHARED_OPTIONS = ("temperature", "top_k", "cache")
_MOST_NEW_TOKENS = 256


def main(args: list[str]) -> None:
    """Print the samples, with a blank line between them."""
    print("\n\n".join(run_command(_parser(), args, _generate)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-loss generate", description="Prints text from a causal or diffusion model.")
    add = parser.add_argument
    add("--prompt", default="", help="the text to continue; a diffusion model also fills in [MASK] and [MASK*5]")
    add("--chat", action="store_true", help="take the prompt as a user's message, and print the assistant's answer")
    add("--samples", type=int, default=1, help="how many texts to print")
    add("--max_new_tokens", type=int, help="default: up to the length of a training row, or none after a [MASK]")
    add("--temperature", type=float, help="0 takes the likeliest token; default: 1, or that of the model's rollouts")
    add("--top_p", type=float, default=1.0, help="draw from the likeliest tokens that hold this much probability")
    add("--top_k", type=int, help="draw from this many likeliest tokens")
    add("--stop", action="append", metavar="TEXT", help="end a sample before this text; may be given several times")
    add("--cache", type=_true_or_false, nargs="?", const=True, help="false: read whole rows, with no key-value cache")
    add("--seed", type=int, default=0, help="the same seed gives the same text")
    add("--device", type=available_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add = parser.add_argument_group("for diffusion models").add_argument
    add(
        "--sampler",
        type=_sampler,
        choices=_NamesOrFunction(get_args(SamplerName)),
        help="or your own function, as module.name; default: ancestral, or that of the model's rollouts",
    )
    add("--steps", type=int, help="the most forward passes for a block; default: one a token")
    add("--threshold", type=float, help="the probability at which a token is revealed; default: 0.9, or by chance")
    add("--block_size", type=int, help="finish this many tokens before the next")
    add_checkpoint_arguments(parser)
    return parser


def _true_or_false(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, but is {word!r}")
    return word.lower() == "true"


class _NamesOrFunction(list[str]):
    def __contains__(self, sampler: object) -> bool:
        return callable(sampler) or super().__contains__(sampler)


def _sampler(name: str) -> str | Sampler:
    if "." not in name:
        return name
    try:
        sampler = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"can't import {name}: {error}") from None
    if not callable(sampler) or isinstance(sampler, type):
        raise argparse.ArgumentTypeError(f"{name} must be a function, or an instance that can be called")
    return sampler


def _generate(options: argparse.Namespace) -> list[str]:
    if options.samples < 1:
        raise ValueError(f"--samples must be at least 1, but is {options.samples}.")
    if "" in (options.stop or ()):
        raise ValueError("--stop needs a text, but one is empty.")
    run = SavedRun(options)
    module, data = run.module(), run.data()
    if not isinstance(module, MaskedDiffusionMixin | TokenLossMixin):
        raise ValueError(f"{type(module).__name__} has neither TokenLossMixin nor MaskedDiffusionMixin.")
    text = run.text_format
    tokenizer = _tokenizer(options.tokenizer_name if text is None else text.tokenizer_name, data, module)
    if module.vocab_size is not None and module.vocab_size < tokenizer.vocab_size - 1:  # the mask may be the last
        raise ValueError(f"The model has {module.vocab_size} token ids, but the tokenizer {tokenizer.vocab_size}.")
    if text is not None:
        text.check_vocabulary(tokenizer.vocabulary())

    arguments: dict[str, Any] = {k: v for k in _DIFFUSION_OPTIONS if (v := getattr(options, k)) is not None}
    has_blanks = not options.chat and _BLANK.search(options.prompt) is not None
    chats = _chats(tokenizer, data, text) if options.chat else None
    end_ids = sorted(
        tokenizer.stop_ids
        | {*(chats.answer_end_ids() if chats else ())}
        | {*(end_ids_of(module.net, text) if isinstance(module, PretrainedModule) else ())}
    )
    passes = torch.zeros(options.samples)  # that each row has needed
    if isinstance(module, TokenLossMixin):
        if arguments or has_blanks:
            given = f"--{next(iter(arguments))}" if arguments else "[MASK]"
            raise ValueError(f"{given} is for diffusion models, but {type(module).__name__} is causal.")
        arguments["end_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
    else:
        arguments |= _counting(passes, arguments.get("sampler"), module.mask_token_id)
    arguments |= {k: v for k in _SHARED_OPTIONS if (v := getattr(options, k)) is not None}
    mask_id = getattr(module, "mask_token_id", -1)
    prompt = chats.encode_question(options.prompt) if chats else _encode(options.prompt, tokenizer, mask_id)
    new_tokens = options.max_new_tokens
    if new_tokens is None:
        room = getattr(data, "max_length", len(prompt) + _MOST_NEW_TOKENS) - len(prompt)
        as_trained = getattr(module, "max_new_tokens", None) or getattr(module, "canvas_length", None)
        new_tokens = 0 if has_blanks else as_trained or min(room, _MOST_NEW_TOKENS)
        if new_tokens <= 0 and not has_blanks:
            raise ValueError("The prompt is as long as a training row. To go on all the same, give --max_new_tokens.")
    ending = [tokenizer.end_id] if has_blanks and not new_tokens else []  # the prompt is then a whole document
    if new_tokens and isinstance(module, MaskedDiffusionMixin):
        arguments["end_token_id"] = [token for token in end_ids if can_draw(module, token)]
    if options.stop:
        if not new_tokens:
            raise ValueError("--stop ends new text, and has no effect on blanks. Add --max_new_tokens.")
        arguments["stop"] = lambda _, tokens: any(map(tokenizer.decode(tokens).__contains__, options.stop))

    rows = module.to(options.device).generate(
        torch.tensor([prompt + ending] * options.samples),
        max_new_tokens=new_tokens,
        top_p=options.top_p,
        seed=options.seed,
        **arguments,
    )
    continuations = [[*takewhile(lambda token: token not in end_ids, row[len(prompt) :])] for row in rows.tolist()]
    if passes.any():
        written = [prompt.count(mask_id) + min(len(rest) + 1, new_tokens) for rest in continuations]  # with the end
        _report_passes(passes.mean().item(), sum(written) / len(written))
    starts: list[list[int]] = [[] if chats else row[: len(prompt)] for row in rows.tolist()]
    return list(map(partial(_text, tokenizer, options.stop or ()), starts, continuations))


def _text(tokenizer: Tokenizer, stops: Sequence[str], start: list[int], rest: list[int]) -> str:
    """A sample, up to the first stop text after its prompt."""
    text, first_new = tokenizer.decode(start + rest), len(tokenizer.decode(start))
    return text[: min((place for stop in stops if (place := text.find(stop, first_new)) >= 0), default=None)]


def _counting(passes: torch.Tensor, sampler: str | Sampler | None, mask_id: int) -> dict[str, Any]:
    """The arguments with which ``generate`` adds up each row's ``passes``."""
    is_open = torch.ones_like(passes, dtype=torch.bool)

    def on_step(ids: torch.Tensor) -> None:
        passes.add_(is_open)
        is_open.copy_((ids == mask_id).any(1))

    def counted(step: SamplingStep) -> torch.Tensor:
        """A user's sampler may go on to change a row that has no masks."""
        passes.add_(step.editable.any(1))
        return cast(Sampler, sampler)(step)

    return {"sampler": counted} if callable(sampler) else {"on_step": on_step}


def _report_passes(passes: float, tokens: float) -> None:
    """The line goes to stderr, to keep the samples apart."""
    rate = f"{tokens / passes:.2f} tokens per forward pass"
    print(f"{rate}: {round(tokens, 2):g} in {passes:.2f} a sample", file=sys.stderr)


def _tokenizer(name: str | None, data: Any, module: object) -> Tokenizer:
    if name is not None:
        return tokenizer_of(name, module)
    if not isinstance(getattr(data, "tokenizer", None), Tokenizer):
        raise ValueError(
            "The checkpoint does not say how its text was tokenized. "
            'Add --tokenizer_name with a Hugging Face tokenizer, or with "bytes".'
        )
    return data.tokenizer


def _chats(tokenizer: Tokenizer, data: Any, text: TextFormat | None) -> ChatEncoder:
    """With the template that the run was trained with."""
    if text is not None:
        return ChatEncoder(tokenizer, text.chat_template)
    template = chosen_template(getattr(data, "chat_template", None), tokenizer)
    return ChatEncoder(tokenizer, template, getattr(data, "chat_template_kwargs", None))


def _encode(prompt: str, tokenizer: Tokenizer, mask_token_id: int) -> list[int]:
    """The start of a document, with mask ids for the prompt's blanks."""
    parts, ids = _BLANK.split(prompt), list(tokenizer.first_ids)
    for text, count in zip(parts[:-1:2], parts[1::2], strict=True):
        # In a vocabulary of words, the space before a word belongs to its token.
        ids += tokenizer.encode(text.removesuffix(" ") if isinstance(tokenizer, HuggingFaceTokenizer) else text)
        ids += [mask_token_id] * int(count or 1)
    return ids + tokenizer.encode(parts[-1]) or [tokenizer.start_id]
