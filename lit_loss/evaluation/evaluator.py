"""A module with the settings of its evaluation, and the figures that need no harness."""

import math
import os
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from lightning.pytorch import LightningModule

from lit_loss.evaluation.batching import Batcher, text_config_of
from lit_loss.evaluation.decoding import Decoding, checked_generation, decoding_of
from lit_loss.evaluation.figures import (
    GenerativePerplexity,
    Perplexity,
    entropy_of,
    perplexity_of,
    stderr_at_fixed_tokens,
    stderr_of_mean,
)
from lit_loss.evaluation.judge import Judge
from lit_loss.evaluation.one_pass import exact_scores, scored_in_one_pass
from lit_loss.evaluation.prompting import Ids, Prompting
from lit_loss.evaluation.scoring import Estimate, Pair, bounds, windows
from lit_loss.evaluation.writing import Answer, Prompt, Writer
from lit_loss.functional.options import check_whole_number
from lit_loss.loops.attach import trainer_of
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.models.pretrained import PretrainedModule, longest_row_of
from lit_loss.parallel.placement import is_sharded

_DEFAULT_DRAWS = 64
_LENGTH_OF_A_SAMPLE = 256
_LENGTH_WITHOUT_POSITIONS = 2048  # for a model such as Mamba, as in the harness
_NAMES_OF_POSITIONS = ("max_position_embeddings", "n_positions", "n_ctx", "max_sequence_length")
_DIFFUSION_SETTINGS = ("mask_token_id", "block_size", "shift_logits", "canvas_length", "end_token_id", "schedule")
# Why an option has had no effect.
_UNUSED_BECAUSE = {
    "draws": "no likelihood needed more than one pass",
    "seed": "nothing was drawn at random",
    "canvas": "no continuation was scored",
    "chat_template": "no chat was written",
    "generation": "no text was generated",
}


class Evaluator:
    """Evaluates a causal or diffusion module on text, in this process and on the module's device.

    No result depends on ``batch_size`` or on the order of the texts, up to rounding.

    Args:
        module: A module with ``TokenLossMixin`` that predicts the next token, or one with ``MaskedDiffusionMixin``.
        tokenizer: A Hugging Face tokenizer, its name or folder, or "bytes". By default the one that the module was
            trained with, or that a shipped module comes with.
        max_length: The most tokens that the network reads at once. By default a Hugging Face model's number of
            positions, or else the ``max_length`` of the data that the module was trained on.
        batch_size: The most rows in a forward pass.
        draws: For diffusion, the forward passes that estimate a likelihood, or "exact". By default 64.
        seed: The seed of the masks and of the samples. By default 0.
        generation: Arguments of the module's ``generate``, such as ``{"steps": 32}``. They win over a task's own.
        chat_template: Jinja text, a file, or a tokenizer's name. By default the one that the module was trained with.
        canvas: Score each continuation of a task as a whole answer, with the end tokens that the module adds in
            training. By default only its own tokens are scored.
    """

    def __init__(
        self,
        module: LightningModule,
        *,
        tokenizer: Any = None,
        max_length: int | None = None,
        batch_size: int = 8,
        draws: int | Literal["exact"] | None = None,
        seed: int | None = None,
        generation: Mapping[str, Any] | None = None,
        chat_template: str | Mapping[str, str] | None = None,
        canvas: bool = False,
    ) -> None:
        super().__init__()
        self._module: Any = _checked_module(module)
        self._is_diffusion = isinstance(module, MaskedDiffusionMixin)
        if draws is not None and not self._is_diffusion:
            raise ValueError(f"draws is for diffusion models, but {type(module).__name__} is causal, and so exact.")
        if canvas and not (self._is_diffusion and self._module.end_token_id is not None):
            raise ValueError(f"canvas needs a diffusion module with an end_token_id, unlike {type(module).__name__}.")
        self._draws, self._seed, self._canvas = _DEFAULT_DRAWS if draws is None else draws, seed or 0, canvas
        if self._draws != "exact":
            check_whole_number("draws", self._draws, 2)  # one draw has no standard error
        check_whole_number("seed", self._seed, 0)
        check_whole_number("batch_size", batch_size, 1)
        self._generation = checked_generation(self._module, generation or {})
        self._prompting, self._batcher = Prompting(module, tokenizer, chat_template), Batcher(module, batch_size)
        self._max_length = _checked_length(module, max_length)
        self._longest_row = self._max_length + (not self._is_diffusion)  # a causal model never reads the last token
        given = {"draws": draws, "seed": seed, "generation": generation or None, "canvas": canvas or None}
        self._unused = {name for name, value in (given | {"chat_template": chat_template}).items() if value is not None}

    @property
    def settings(self) -> dict[str, Any]:
        """What the results depend on, to publish with them."""
        module = self._module
        settings = {
            "module": f"{type(module).__module__}.{type(module).__qualname__}",
            "model_name": getattr(module, "model_name", None),
            "parameters": sum(parameter.numel() for parameter in module.parameters()),
            "dtype": str(next(module.parameters(), module).dtype).removeprefix("torch."),
            "device": str(module.device),
            "tokenizer": self._prompting.tokenizer_name,
            "end_token_ids": sorted(self._prompting.end_ids),
            "max_length": self._max_length,
            "batch_size": self._batcher.size,
            "seed": self._seed,
            "likelihood": "bound" if self._is_diffusion else "exact",
        }
        if self._is_diffusion:
            settings |= {"draws": self._draws, "canvas": self._canvas}
            settings |= {name: getattr(module, name) for name in _DIFFUSION_SETTINGS}
        return settings

    def perplexity(self, texts: Iterable[str]) -> Perplexity:
        """Score each text from the start token on, with no end token. A long one is scored in several rows.

        Args:
            texts: The documents.
        """
        texts = _checked_texts(texts, "texts")
        rows = [self._windows(self._prompting.plain(text, parse_markers=False)) for text in texts]
        pairs = [pair for own in rows for pair in own]
        if not (tokens := sum(len(pair.continuation) for pair in pairs)):
            raise ValueError("There is no text to score.")
        self._prompting.warn_of_lost_text(texts)
        total = self._total(pairs, self._log_likelihoods(pairs))
        bits = math.log(2) * sum(len(text.encode()) for text in texts)
        perplexity, long_texts = perplexity_of(-total, total.stderr, tokens), sum(len(own) > 1 for own in rows)
        return Perplexity(*perplexity, -total / bits, total.stderr / bits, -total, tokens, len(texts), long_texts)

    def generative_perplexity(
        self, judge: "str | os.PathLike[str] | Evaluator", *, samples: int | Iterable[str] = 64
    ) -> GenerativePerplexity:
        """Draw samples from the start token alone, and report their perplexity under a judge and their entropy.

        A sample is cut before its first end token. The judge reads the rest as text, and scores no end token.

        Args:
            judge: The name or folder of a causal Hugging Face model, or an ``Evaluator`` of any causal module.
            samples: How many samples to draw. Or texts to judge instead, such as real ones to compare with.
        """
        if not isinstance(judge, Evaluator):
            loaded = Judge(str(judge)).to(self._module.device)
            judge = Evaluator(loaded, tokenizer=str(judge), batch_size=self._batcher.size)
        if judge._is_diffusion:
            raise ValueError("A judge must be a causal model, since a diffusion model gives only a bound.")
        generation: dict[str, Any] = {}
        if isinstance(samples, Iterable):
            texts = _checked_texts(samples, "samples")
            answers = [Answer(self._prompting.plain(text, parse_markers=False), text, False) for text in texts]
        else:
            answers, generation = self._samples(samples)

        rows = [judge._windows(judge._prompting.plain(answer.text, parse_markers=False)) for answer in answers]
        judged = [(answer.ids, own) for answer, own in zip(answers, rows, strict=True) if own and answer.ids]
        if not judged:
            raise ValueError(f"All {len(answers)} samples are empty, so there is nothing to judge.")
        scores = judge._log_likelihoods(pair for _, own in judged for pair in own)
        nats = [-float(self._total(own, scores)) for _, own in judged]
        tokens = [sum(len(pair.continuation) for pair in own) for _, own in judged]
        entropies = [entropy_of(ids) for ids, _ in judged]
        return GenerativePerplexity(
            *perplexity_of(math.fsum(nats), stderr_at_fixed_tokens(nats, tokens), sum(tokens)),
            entropy=statistics.fmean(entropies),
            entropy_stderr=stderr_of_mean(entropies),
            mean_length=statistics.fmean(len(ids) for ids, _ in judged),
            ended_samples=sum(answer.has_ended for answer in answers),
            empty_samples=len(answers) - len(judged),
            long_samples=sum(len(own) > 1 for _, own in judged),
            judge_tokens=sum(tokens),
            generation=generation,
            samples=[answer.text for answer in answers],
        )

    def warn_of_unused_options(self) -> None:
        """Warn of each option that was given, and has had no effect on what was evaluated so far."""
        for name in sorted(self._unused):
            warnings.warn(f"`{name}` has had no effect, since {_UNUSED_BECAUSE[name]}.", stacklevel=2)
        self._unused.clear()

    def _windows(self, ids: Ids) -> list[Pair]:
        return list(windows(self._prompting.tokenizer.start_id, ids, self._longest_row))

    def _log_likelihoods(self, pairs: Iterable[Pair]) -> dict[Pair, Estimate]:
        exact = scored_in_one_pass(self._module, pairs := set(pairs))
        scores = {pair: value for pair, (value, _) in exact_scores(self._module, exact, self._batcher).items()}
        return scores | self._bounds(pairs - exact)

    def _bounds(self, pairs: set[Pair]) -> dict[Pair, Estimate]:
        if not pairs:
            return {}
        self._unused -= {"draws", "seed"}
        return bounds(self._module, pairs, self._batcher, draws=self._draws, seed=self._seed)

    @staticmethod
    def _total(pairs: Sequence[Pair], scores: Mapping[Pair, Estimate]) -> Estimate:
        """Copies of a row get the same masks, so their errors add up, where those of other rows add in squares."""
        errors = [copies * scores[pair].stderr for pair, copies in sorted(Counter(pairs).items())]
        return Estimate(math.fsum(scores[pair] for pair in pairs), math.hypot(*errors))

    def _samples(self, count: int) -> tuple[list[Answer], dict[str, Any]]:
        check_whole_number("samples", count, 1)
        start = self._prompting.prompt("")
        temperature = getattr(self._module, "temperature", 1.0) if hasattr(self._module, "rollout_sampler") else 1.0
        decoding = self._decoding({"temperature": temperature}, min(self._room - len(start), _LENGTH_OF_A_SAMPLE))
        if decoding.until:
            raise ValueError("A sample ends at an end token or at its length, so `until` is only for tasks.")
        self._prompt_room(decoding, at_least=len(start))
        if count > 1 and not decoding.is_random:
            warnings.warn("All samples are the same, since decoding is greedy. Raise the temperature.", stacklevel=1)
        prompts = [Prompt(start, index) for index in range(count)]
        answers = self._answers(prompts, decoding, self._prompting.end_ids)
        return [answers[prompt] for prompt in prompts], decoding.settings

    def _decoding(self, task: Mapping[str, Any], default_length: int) -> Decoding:
        as_trained = getattr(self._module, "max_new_tokens", None) or getattr(self._module, "canvas_length", None)
        return decoding_of(self._module, task, self._generation, as_trained or default_length)

    @property
    def _room(self) -> int:
        """The longest row that can be generated. A model that fills up its last block gets whole ones."""
        fills = self._is_diffusion and self._module.end_token_id is not None
        return self._max_length - self._max_length % ((self._module.block_size or 1) if fills else 1)

    def _prompt_room(self, decoding: Decoding, at_least: int = 1) -> int:
        if (room := self._room - decoding.max_new_tokens) < at_least:
            raise ValueError(
                f"{decoding.max_new_tokens} new tokens leave no room for a prompt in max_length={self._max_length}. "
                "Lower max_new_tokens among the generation arguments, or raise max_length."
            )
        return room

    def _answers(self, prompts: list[Prompt], decoding: Decoding, end_ids: set[int]) -> dict[Prompt, Answer]:
        self._unused -= {"generation", "seed"} if decoding.is_random else {"generation"}
        return Writer(self._module, self._prompting, decoding, end_ids, self._seed).answers(prompts, self._batcher)


def _checked_module(module: LightningModule) -> Any:
    if not (isinstance(module, MaskedDiffusionMixin) or (isinstance(module, TokenLossMixin) and module.shift)):
        raise ValueError(
            f"{type(module).__name__} can't be evaluated on text. That needs MaskedDiffusionMixin, or TokenLossMixin "
            "with shift=True."
        )
    if is_sharded(module):
        raise ValueError("The module's weights are sharded. Save a checkpoint, and give that to `lit-loss evaluate`.")
    return module


def _checked_length(module: LightningModule, given: int | None) -> int:
    config = text_config_of(module)
    positions = longest_row_of(module) if isinstance(module, PretrainedModule) else None
    positions = positions or next(filter(None, (getattr(config, name, None) for name in _NAMES_OF_POSITIONS)), None)
    if given is None:
        trained = getattr(getattr(trainer_of(module), "datamodule", None), "max_length", None)
        given = positions or trained or (None if config is None else _LENGTH_WITHOUT_POSITIONS)
    if given is None:
        raise ValueError(
            f"{type(module).__name__} does not say how many tokens it can read. Give max_length, such as that of its "
            "training rows."
        )
    check_whole_number("max_length", given, 2)
    if positions is not None and given > positions:
        raise ValueError(f"The model has {positions} positions, but max_length is {given}.")
    return given


def _checked_texts(texts: Iterable[str], name: str) -> list[str]:
    listed = None if isinstance(texts, str) else list(texts)
    if listed is None or not all(isinstance(text, str) for text in listed):
        raise ValueError(f"{name} must be a list of strings, one for each document.")
    return listed
