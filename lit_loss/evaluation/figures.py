"""What is reported of texts and of samples, and its arithmetic."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Perplexity:
    """How well a model predicts texts. For a diffusion model each figure is an upper bound.

    Attributes:
        perplexity: exp(nats / tokens), in the model's own tokens.
        perplexity_stderr: Its standard error over the masks. It is 0 for a causal model.
        bits_per_byte: The same nats for each byte of UTF-8, which can be compared between tokenizers.
        bits_per_byte_stderr: Its standard error over the masks.
        nats: The negative log-likelihood of all the texts.
        tokens: The number of tokens that were scored.
        texts: The number of texts.
        long_texts: How many of them were longer than a row, and so were scored in several.
    """

    perplexity: float
    perplexity_stderr: float
    bits_per_byte: float
    bits_per_byte_stderr: float
    nats: float
    tokens: int
    texts: int
    long_texts: int


@dataclass(frozen=True)
class GenerativePerplexity:
    """How likely a judge finds a model's samples, and how varied they are. Repetition lowers both.

    Attributes:
        perplexity: exp(nats / tokens) under the judge, over all the samples, in the judge's tokens.
        perplexity_stderr: Its standard error over the samples.
        entropy: The mean entropy, in nats, of the frequencies of a sample's tokens, which are the model's own.
        entropy_stderr: Its standard error over the samples.
        mean_length: The mean number of the model's tokens in a sample that is not empty.
        ended_samples: How many samples were cut at an end token, rather than at the length.
        empty_samples: How many had no text. They count in no figure.
        long_samples: How many were longer than the judge's rows, and so were scored in several.
        judge_tokens: The number of tokens that the judge scored.
        generation: The arguments that the samples were drawn with. It is empty for given texts.
        samples: The texts.
    """

    perplexity: float
    perplexity_stderr: float
    entropy: float
    entropy_stderr: float
    mean_length: float
    ended_samples: int
    empty_samples: int
    long_samples: int
    judge_tokens: int
    generation: dict[str, Any]
    samples: list[str] = field(repr=False)


def perplexity_of(nats: float, stderr: float, tokens: int) -> tuple[float, float]:
    """The perplexity and, to first order, its standard error. It is infinite where a float can't hold it."""
    perplexity = torch.tensor(nats / tokens, dtype=torch.float64, device="cpu").exp().item()
    return perplexity, perplexity * stderr / tokens if stderr else 0.0


def stderr_at_fixed_tokens(nats: Sequence[float], tokens: Sequence[int]) -> float:
    """That of the samples' total nats, less the part that comes from their lengths, which a ratio cancels."""
    rate = math.fsum(nats) / sum(tokens)
    return len(nats) * stderr_of_mean([own - rate * length for own, length in zip(nats, tokens, strict=True)])


def stderr_of_mean(values: Sequence[float]) -> float:
    """NaN for one value."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return math.nan
    return statistics.stdev(values) / math.sqrt(len(values))


def entropy_of(ids: Sequence[int]) -> float:
    """Of the ids' frequencies, in nats.

    >>> round(entropy_of([5, 5, 7, 7]), 3), entropy_of([5, 5])
    (0.693, 0.0)
    """
    return math.fsum(count / len(ids) * math.log(len(ids) / count) for count in Counter(ids).values())
