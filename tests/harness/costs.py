"""Counting what lit_loss asks of torch, apart from what the engines ask."""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lit_loss

PACKAGE = str(Path(lit_loss.__file__).parent)


def called_by_lit_loss():
    """Whether the nearest caller outside torch and this file is in the package."""
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__ or frame.f_globals["__name__"].partition(".")[0] == "torch":
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(PACKAGE)


class CountsCollectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.counts["ours" if called_by_lit_loss() else "others"] += 1
        return op(*args, **(kwargs or {}))


class NotesReads(torch.overrides.TorchFunctionMode):
    """Counts our reads of any value that comes from the weights or a transferred batch, as a GPU's all would."""

    READS = frozenset({"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"})

    def __init__(self):
        super().__init__()
        self.on_device = torch.utils.weak.WeakIdKeyDictionary()
        self.reads = 0

    def mark(self, tensors):
        self.on_device.update(dict.fromkeys(tensors))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor in self.on_device for tensor in inputs):
            self.mark(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self.reads += function.__name__ in self.READS and called_by_lit_loss()
        return result
