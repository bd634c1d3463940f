"""How much a task's metrics owe to the masks that were drawn.

A metric is any function of the likelihoods, such as a perplexity or a count of right answers. So each likelihood is
moved at random by its own standard error, the task computes its metrics again, and their spread is reported.
"""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from numbers import Real
from typing import Any

import numpy as np

from lit_loss.evaluation.figures import stderr_of_mean
from lit_loss.evaluation.scoring import Estimate

_REPLICATES = 64  # which give the error itself to about 9%


def add_sampling_errors(results: MutableMapping[str, Any], tasks: Mapping[str, Any], groups: Mapping[str, Any]) -> None:
    """Put ``"acc_sampling_stderr,none"`` beside ``"acc,none"``, for each task and group that rests on likelihoods."""
    replicates = {name: _replicated_metrics(task) for name, task in tasks.items() if _has_estimates(task)}
    # A task without estimates is the same in every replicate.
    by_replicate = [
        {name: {**results[name], **(replicates[name][index] if name in replicates else {})} for name in tasks}
        for index in range(_REPLICATES)
    ]
    for name, group in groups.items():
        estimated = {key for task in group.get_all_tasks() for key in replicates.get(task.task_name, [{}])[0]}
        aggregates = [group.aggregate(metrics) for metrics in by_replicate] if estimated else []
        replicates[name] = [{key: found[key] for key in estimated & found.keys()} for found in aggregates] or [{}]
    for name, metrics in replicates.items():
        for key in metrics[0]:
            if all(isinstance(own.get(key), Real) for own in metrics):
                metric, _, filter_name = key.partition(",")
                spread = stderr_of_mean([float(own[key]) for own in metrics]) * len(metrics) ** 0.5
                results[name][f"{metric}_sampling_stderr,{filter_name}"] = spread


def _replicated_metrics(task: Any) -> list[dict[str, Any]]:
    documents = defaultdict(list)
    for request in task.instances:
        documents[request.doc_id].append(request)
    values: list[dict[tuple[str, str], list[Any]]] = [defaultdict(list) for _ in range(_REPLICATES)]
    for filter_name in task.instances[0].filtered_resps:
        for requests in documents.values():
            requests.sort(key=lambda request: request.idx)
            responses = [request.filtered_resps[filter_name] for request in requests]
            for own, metrics in zip(values, _replicated_document(task, requests, responses), strict=True):
                for metric, value in metrics.items():
                    own[metric, filter_name].append(value)
    aggregations = defaultdict(lambda: statistics.fmean, task.aggregation())
    return [{",".join(key): aggregations[key[0]](items) for key, items in own.items()} for own in values]


def _replicated_document(task: Any, requests: list[Any], responses: list[Any]) -> list[Mapping[str, Any]]:
    if not any(getattr(_likelihood_in(response), "stderr", 0) for response in responses):
        return [task.process_results(requests[0].doc, responses)] * _REPLICATES
    moved = [_moved(response, request.args) for request, response in zip(requests, responses, strict=True)]
    return [task.process_results(requests[0].doc, list(own)) for own in zip(*moved, strict=True)]


def _moved(response: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """Equal requests have had the same masks, so they move together."""
    if not isinstance(value := _likelihood_in(response), Estimate):
        return [response] * _REPLICATES
    seed = int.from_bytes(hashlib.blake2b(ascii(arguments).encode(), digest_size=8).digest())
    values = (float(value) + value.stderr * np.random.default_rng(seed).standard_normal(_REPLICATES)).tolist()
    return values if response is value else [(own, *response[1:]) for own in values]


def _has_estimates(task: Any) -> bool:
    responses = (response for request in task.instances for response in request.filtered_resps.values())
    return any(isinstance(_likelihood_in(response), Estimate) for response in responses)


def _likelihood_in(response: Any) -> Any:
    return response[0] if isinstance(response, tuple) and response else response
