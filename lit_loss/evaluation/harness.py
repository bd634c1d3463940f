"""The model class for lm-evaluation-harness."""

import hashlib
import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from lightning.pytorch import LightningModule
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lit_loss.data.tokenizer import HuggingFaceTokenizer
from lit_loss.evaluation.decoding import Decoding
from lit_loss.evaluation.evaluator import Evaluator
from lit_loss.evaluation.one_pass import exact_scores, scored_in_one_pass
from lit_loss.evaluation.prompting import Ids
from lit_loss.evaluation.sampling_error import add_sampling_errors
from lit_loss.evaluation.scoring import Estimate, Pair, greedy_pairs, on_canvas
from lit_loss.evaluation.writing import Prompt

_LENGTH_OF_AN_ANSWER = 256  # the harness's own default


@dataclass
class _TaskLog:
    """What became of one task's requests."""

    requests: int = 0
    cut_prompts: int = 0
    unfinished_answers: int = 0
    errors: list[float] = field(default_factory=list)  # of each likelihood
    generation: list[dict[str, Any]] = field(default_factory=list)  # each distinct set of arguments

    @property
    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"requests": self.requests, "cut_prompts": self.cut_prompts}
        if self.errors:
            summary["likelihood_stderr"] = math.hypot(*sorted(self.errors)) / math.sqrt(len(self.errors))
        if self.generation:
            summary |= {"unfinished_answers": self.unfinished_answers, "generation": self.generation}
        return summary


class HarnessLM(Evaluator, LM):
    """A causal or diffusion module as a model of lm-evaluation-harness, which needs the extra ``evaluation``."""

    def __init__(self, module: LightningModule, **options: Any) -> None:
        super().__init__(module, **options)
        self._logs: dict[str, _TaskLog] = defaultdict(_TaskLog)
        self._writes_chats = False

    def evaluate(
        self, tasks: str | os.PathLike[str] | Sequence[Any], *, warn_of_unused: bool = True, **options: Any
    ) -> dict[str, Any]:
        """Run the harness's ``simple_evaluate``, and add each metric's error from the masks.

        Args:
            tasks: Names of tasks, groups or tags, YAML files, or configs as dicts.
            warn_of_unused: Call ``warn_of_unused_options`` at the end. Set False if more is evaluated afterwards.
            **options: Those of ``simple_evaluate``, such as ``num_fewshot``, ``apply_chat_template`` and ``limit``.
                ``include_path`` is a folder of further tasks.

        Returns:
            The harness's results. For a diffusion module, a metric such as ``"acc,none"`` has its standard error
            over the masks beside it, as ``"acc_sampling_stderr,none"``.
        """
        from lm_eval.evaluator import simple_evaluate  # which takes seconds, and brings `datasets`

        from lit_loss.evaluation.tasks import Tasks, explaining_too_few_examples

        if refused := sorted(options.keys() & {"model", "model_args", "batch_size", "max_batch_size", "device"}):
            raise ValueError(f"`{refused[0]}` would have no effect here. Set it on the module or on HarnessLM.")
        if isinstance(options.get("apply_chat_template"), str):
            raise ValueError("Choose the template by HarnessLM's chat_template, and set apply_chat_template=True.")
        found = Tasks([tasks] if isinstance(tasks, str | os.PathLike | dict) else tasks, options, self._try_generating)
        passed = {name: value for name, value in options.items() if name != "include_path"} | {"task_manager": found}
        self._logs.clear()
        self._writes_chats = False
        # After a fit on several ranks, the harness would give None to all but the first.
        with patch.dict(os.environ, LOCAL_RANK="0"), explaining_too_few_examples():
            results = simple_evaluate(model=self, tasks=found.specs, **passed)
        results["config"] |= self.get_model_info()  # the harness overwrites the batch size and device with None
        if self._is_diffusion:
            add_sampling_errors(results["results"], found.tasks, found.groups)
            for name, metrics in results.get("groups", {}).items():
                metrics |= results["results"][name]
        if warn_of_unused:
            self.warn_of_unused_options()
        return results

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        whole = [Pair(*self._prompting.pair(*request.args)) for request in requests]
        contexts = self._fitted(requests, [(pair.context, self._context_room(pair)) for pair in whole])
        pairs = [Pair(context, pair.continuation) for context, pair in zip(contexts, whole, strict=True)]
        if self._canvas:
            self._unused.discard("canvas")
            pairs = [on_canvas(self._module, pair) for pair in pairs]
        scored = {pair for pair in pairs if pair.continuation}
        scores = exact_scores(self._module, scored_in_one_pass(self._module, scored), self._batcher)
        if rest := scored - scores.keys():
            greedy = greedy_pairs(self._module, rest, self._batcher)
            scores |= {pair: (value, pair in greedy) for pair, value in self._bounds(rest).items()}
        results = [scores.get(pair, (Estimate(0.0), True)) for pair in pairs]  # nothing follows with certainty
        self._log_errors(requests, [value for value, _ in results])
        return list(results)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        self._prompting.warn_of_lost_text([request.args[0] for request in requests])
        rows = [self._windows(self._rolling_ids(request.args[0])) for request in requests]
        scores = self._log_likelihoods(pair for own in rows for pair in own)
        totals = [self._total(own, scores) for own in rows]
        for request in requests:
            self._log_of(request).requests += 1
        self._log_errors(requests, totals)
        return list(totals)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        kinds = [repr(sorted(request.args[1].items())) for request in requests]
        arguments = {kind: request.args[1] for kind, request in zip(kinds, requests, strict=True)}
        decodings = {kind: self._task_decoding(given) for kind, given in arguments.items()}
        whole = [self._prompting.prompt(request.args[0]) for request in requests]
        rooms = [self._prompt_room(decodings[kind]) for kind in kinds]
        prompts = _named(requests, self._fitted(requests, list(zip(whole, rooms, strict=True))))

        texts = [""] * len(requests)
        end_ids = self._prompting.end_ids | (self._prompting.answer_end_ids if self._writes_chats else set())
        for kind, decoding in decodings.items():
            own = [index for index in range(len(requests)) if kinds[index] == kind]
            answers = self._answers([prompts[index] for index in own], decoding, end_ids)
            for index in own:
                log, answer = self._log_of(requests[index]), answers[prompts[index]]
                texts[index] = answer.text
                log.unfinished_answers += not answer.has_ended
                log.generation += [] if decoding.settings in log.generation else [decoding.settings]
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self._writes_chats = True
        self._unused.discard("chat_template")
        return self._prompting.chat(chat_history, asks=add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._prompting.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        # The harness names its cache of written chats by this, so it covers the template too.
        named = self._prompting.tokenizer.fingerprint, self._prompting.chat_template
        return hashlib.sha256(repr(named).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        # The harness adds this to its results' `config`.
        chats = {"chat_template": self._prompting.chat_template} if self._writes_chats else {}
        return self.settings | chats | {"requests": {name: log.summary for name, log in self._logs.items()}}

    def _task_decoding(self, arguments: Mapping[str, Any]) -> Decoding:
        return self._decoding(arguments, min(self._room // 2, _LENGTH_OF_AN_ANSWER))

    def _try_generating(self, arguments: Mapping[str, Any]) -> None:
        """Write one answer with a task's arguments, so that a bad one does not fail after hours of other tasks."""
        decoding, start = self._task_decoding(arguments), self._prompting.prompt("")
        self._answers([Prompt(start[-self._prompt_room(decoding) :], 0)], decoding, self._prompting.end_ids)

    def _log_of(self, request: Instance) -> _TaskLog:
        return self._logs[_task_of(request)]

    def _log_errors(self, requests: list[Instance], values: list[Estimate]) -> None:
        if self._is_diffusion:
            for request, value in zip(requests, values, strict=True):
                self._log_of(request).errors.append(value.stderr)

    def _context_room(self, pair: Pair) -> int:
        length = len(pair.continuation)
        if self._canvas:
            length = self._module.canvas_length or length + self._module.block_size  # the most that it can become
        if length >= self._longest_row:
            raise ValueError(
                f"The continuation {self._prompting.decode(pair.continuation)[:40]!r} has {length} tokens, which leave "
                f"no room for a prompt in max_length={self._max_length}. Raise max_length."
            )
        return self._longest_row - length

    def _fitted(self, requests: list[Instance], prompts_and_rooms: list[tuple[Ids, int]]) -> list[Ids]:
        """A prompt that does not fit loses its start, as in the harness's own class, and is counted."""
        names = [_task_of(request) for request in requests]
        cut = Counter(name for name, (ids, room) in zip(names, prompts_and_rooms, strict=True) if len(ids) > room)
        for name, count in Counter(names).items():
            self._logs[name].requests += count
            self._logs[name].cut_prompts += cut[name]
            if cut[name]:
                warnings.warn(
                    f"{cut[name]} of the {count} prompts of {name} do not fit into max_length={self._max_length} with "
                    "their answers, and lose their start. Raise max_length, or take fewer examples or new tokens.",
                    stacklevel=1,
                )
        return [ids[-room:] for ids, room in prompts_and_rooms]

    def _rolling_ids(self, text: str) -> Ids:
        """Where a tokenizer adds a start token, the harness's own class scores it, after another. Ours must agree.

        That class serves neither bytes nor encoders, so their texts are spared a token that no model predicts.
        """
        tokenizer = self._prompting.tokenizer
        is_served = isinstance(tokenizer, HuggingFaceTokenizer) and "cls_token" not in tokenizer.named_markers
        return self._prompting.started(text) if is_served else self._prompting.plain(text)


def _task_of(request: Instance) -> str:
    return request.task_name or "unnamed"


def _named(requests: list[Instance], prompts: list[Ids]) -> list[Prompt]:
    """The harness repeats a request to get several samples, so each copy gets random numbers of its own."""
    copies: Counter[tuple[Any, ...]] = Counter()
    named = []
    for request, ids in zip(requests, prompts, strict=True):
        name = request.task_name, request.doc_id, repr(request.args)
        copies[name] += 1
        named.append(Prompt.named(ids, request.doc_id, copies[name]))
    return named
