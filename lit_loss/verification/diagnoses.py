"""The faults that verification can name, each with its cause and its fix."""

import math

Diagnosis = dict[str, str]

_USE_OURS = "Use one of lit_loss's mixins and, on several devices, an exact_ strategy."

MEAN_OF_MEANS = {
    "mean of means": "Each microbatch is averaged on its own, so what is scored in a small one weighs more than in a "
    f"large one. {_USE_OURS}"
}
LOGGED_MEAN_OF_MEANS = {
    "logged mean of means": "`self.log` averages the batches' values, and not by what each has counted. (Scored "
    "padding looks the same.) Report the values that a mixin logs, or keep a sum and a count in a torchmetrics Metric."
}
RANKS_LOG_APART = {
    "ranks log apart": "Each rank reports the value of its own rows. Report the values that a mixin logs, or keep a "
    "sum and a count in a torchmetrics Metric."
}
RANKS_DIVERGE = {
    "ranks diverge": "The ranks' weights get different updates. Some gradients are not reduced, or are changed "
    "afterwards on one rank."
}
NOT_LOGGED = {"not logged": "Only one of the two runs logs this value."}
OTHER_OBJECTIVE = {
    "other objective": "Even on one batch, the module's update is not that of `objective`. They are different losses."
}
NO_UPDATE = {"no update": "The window's gradient never reached the weights."}
NOT_FINITE = {"not finite": "The layout's result is NaN or infinite, and that of one batch is not."}
SHORT_WINDOW_LOST = {"short window": f"An epoch's last, short window never reached the weights. {_USE_OURS}"}
SHORT_WINDOW_DIFFERS = {"short window": "Full windows are exact, but an epoch's last, short one is not."}

ROW_ORDER = {
    "row order": "`window_loss` gives another gradient when the same rows come in another order, and their order "
    "depends on the split. Find a row's partner by a feature such as an id, and not by its place. If the loss needs an "
    "order, also to break ties, return each row's place in the data as the feature 'row_index'."
}

SEES_PADDING = {
    "sees padding": "A row's gradient changes when its padding is trimmed, as regroup=True does. Pass `attention_mask` "
    "to the network, keep padding out of what it attends to or pools, and with padding on the left count positions "
    "from the mask. Also check that the labels of padding are -100."
}

RANDOMNESS = {
    "randomness": "With dropout off, one batch still gives another result under another seed, so the module or the "
    "collator draws noise. Switch it off, draw it in the dataset, or key it by the row. To leave out a logged value "
    "such as a time, name the others in `metrics`."
}
MANUAL_ACCUMULATION = {
    "manual accumulation": "The module accumulates gradients by its own count, so its windows are not known. Give a "
    "mixin `microbatches_per_window`, and step `if self.ends_window`. Or use automatic optimization, with the "
    "Trainer's accumulate_grad_batches."
}
OVERFLOW = {"overflow": "float16 overflows at every loss scale, so the step is skipped. Verify in float32."}
NO_REFERENCE = {
    "no reference": "One batch gives a result that is zero or not finite. Check that these rows have something to "
    "score, and that the module steps its optimizer after one batch."
}


def batch_norm(layers: list[str]) -> Diagnosis:
    return {
        "BatchNorm": f"{layers[0]} normalizes by its microbatch's statistics, so no split can equal one batch. "
        "To check the rest, put such layers in eval mode."
    }


def coupled_rows(layer: str | None) -> Diagnosis:
    """``layer`` is the first whose output for one row depends on another row, if there is one."""
    if layer is None:
        return {
            "coupled rows": "One row's gradient depends on the network's outputs for other rows, as in a contrastive "
            "loss, batch Dice, or a count that comes from the forward pass. No weighting of microbatches gives such a "
            "loss, in training or in validation. Use WindowLossMixin: run the network in `row_features`, and compute "
            "the loss in `window_loss`. If rows should not meet, look for a leak, as between packed documents."
        }
    return {
        "coupled rows": f"The output of {layer} for one row depends on other rows, so no split can equal one batch. "
        "Look before it for statistics or attention across the batch. If that is meant, use WindowLossMixin, and move "
        "that step and all that follows into `window_loss`."
    }


def coupled_features(name: str) -> Diagnosis:
    return {
        "coupled features": f"The feature {name!r} of a row depends on the other rows of its microbatch. Look in "
        "`row_features` for statistics over the batch, for padding that is pooled or attended to, and for places "
        "such as `arange(len(batch))`. Whatever needs several rows belongs in `window_loss`."
    }


def duplicated_rows(duplicates: int, served: int) -> Diagnosis:
    return {
        "duplicated rows": f"{duplicates} of {served} rows repeat those of another rank. A stock DistributedSampler "
        "pads with repeats, which the exact_ strategies don't. A loader that is not sharded repeats every row."
    }


def short_window(ratio: float, microbatches: int, of: int) -> Diagnosis:
    return {
        "short window": f"A last window with {microbatches} of {of} microbatches gets {ratio:.3g} times the weight "
        f"that it should. {_USE_OURS}"
    }


def factor(ratio: float, accumulation: int, ranks: int, tolerance: float, *, only_known: bool = False) -> Diagnosis:
    """A wrong factor, named after K or W if it equals one of them. With ``only_known``, any other is ignored."""
    sizes = {"K": accumulation, "W": ranks} | ({"K*W": accumulation * ranks} if min(accumulation, ranks) > 1 else {})
    known = {name: float(size) for name, size in sizes.items() if size > 1}
    known |= {f"1/({name})" if "*" in name else f"1/{name}": 1 / size for name, size in known.items()}
    names = [name for name, value in known.items() if math.isclose(ratio, value, rel_tol=tolerance)]
    if only_known and not names:
        return {}
    cause = (
        f"Something divides by the accumulation K = {accumulation} or the ranks W = {ranks} once too often or too "
        "seldom, or a sum is averaged."
        if names
        else "Look for a constant or a count that depends on the split."
    )
    digits = max(4, 2 - math.floor(math.log10(abs(ratio - 1) or 1)))
    shown = f"{ratio:.{digits}g}"
    return {f"factor of {' or '.join(names) or shown}": f"The result is {shown} times what it should be. {cause}"}


def parameter_factor(name: str, ratio: float) -> Diagnosis:
    return {
        "factor in one parameter": f"The update of {name} points the right way, but has {ratio:.3g} times the size."
    }
