"""``lit-loss generate``."""

import argparse
import re
import sys
from itertools import takewhile
from typing import Any, get_args

import torch

from lit_loss.cli.saved_run import SavedRun, add_checkpoint_arguments, run_command
from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.choice import chosen_template
from lit_loss.data.text_format import TextFormat
from lit_loss.data.tokenizer import HuggingFaceTokenizer, Tokenizer, tokenizer_of
from lit_loss.functional.diffusion.unmasking import SamplerName
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.models import PretrainedCausalLM
from lit_loss.models.hugging_face.decoding import end_ids_of

_BLANK = re.compile(r"\[MASK(?:\*(\d+))?\]")
_DIFFUSION_OPTIONS = ("sampler", "steps", "threshold", "block_size")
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
    add("--seed", type=int, default=0, help="the same seed gives the same text")
    add("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add = parser.add_argument_group("for diffusion models").add_argument
    add("--sampler", choices=get_args(SamplerName), help="default: ancestral, or that of the model's rollouts")
    add("--steps", type=int, help="the most forward passes for a block; default: one a token")
    add("--threshold", type=float, help="the probability at which a token is revealed; default: 0.9, or by chance")
    add("--block_size", type=int, help="finish this many tokens before the next")
    add_checkpoint_arguments(parser)
    return parser


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"{name} is not available: {error}") from None


def _generate(options: argparse.Namespace) -> list[str]:
    if options.samples < 1:
        raise ValueError(f"--samples must be at least 1, but is {options.samples}.")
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
        | {*(end_ids_of(module.net, text) if isinstance(module, PretrainedCausalLM) else ())}
    )
    masks_left: list[torch.Tensor] = []  # in each row, after each pass
    if isinstance(module, TokenLossMixin):
        if arguments or has_blanks:
            given = f"--{next(iter(arguments))}" if arguments else "[MASK]"
            raise ValueError(f"{given} is for diffusion models, but {type(module).__name__} is causal.")
        arguments["end_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
    else:
        arguments["on_step"] = lambda ids: masks_left.append((ids == module.mask_token_id).sum(1))
    if options.temperature is not None:
        arguments["temperature"] = options.temperature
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

    rows = module.to(options.device).generate(
        torch.tensor([prompt + ending] * options.samples),
        max_new_tokens=new_tokens,
        top_p=options.top_p,
        seed=options.seed,
        **arguments,
    )
    if masks_left:
        _report_passes(torch.stack(masks_left), prompt.count(mask_id) + new_tokens)
    continuations = (takewhile(lambda token: token not in end_ids, row[len(prompt) :]) for row in rows.tolist())
    starts: list[list[int]] = [[] if chats else row[: len(prompt)] for row in rows.tolist()]
    return [tokenizer.decode([*start, *rest]) for start, rest in zip(starts, continuations, strict=True)]


def _report_passes(masks_left: torch.Tensor, tokens: int) -> None:
    """A row counts the passes that it would take alone. The line goes to stderr, to keep the samples apart."""
    passes = ((masks_left > 0).sum(0) + 1).double().mean().item()
    print(f"{tokens / passes:.2f} tokens per forward pass: {tokens} in {passes:.2f} a sample", file=sys.stderr)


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
