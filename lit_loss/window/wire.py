"""One round between all processes: int64 words to add, words to maximize, and bytes to gather.

All must give the same sizes. A round waits for a GPU once, however many collectives it takes.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

# Up to here one all-gather, reduced on the host, is faster than two all-reduces, and what it brings is still small.
FEW_PROCESSES = 8


class Round(NamedTuple):
    sums: np.ndarray
    maxima: np.ndarray
    data: np.ndarray  # [processes, bytes]


def collective_device(backend: str, root_device: torch.device) -> torch.device:
    """NCCL takes only the rank's own GPU; gloo works on the host, where the values already are."""
    return torch.device("cpu") if "gloo" in backend else root_device


def has_few_processes() -> bool:
    return dist.get_world_size() <= FEW_PROCESSES


def exchange(sums: np.ndarray, maxima: np.ndarray, data: bytes, size: int, root_device: torch.device) -> Round:
    """``data`` is cut or padded to ``size`` bytes, or to the next whole word."""
    size += -size % 8
    words = np.concatenate([sums, maxima, np.frombuffer(data[:size].ljust(size, b"\0"), np.int64)])
    own = torch.from_numpy(words).to(collective_device(dist.get_backend(), root_device))
    middle, end = len(sums), len(sums) + len(maxima)
    if has_few_processes():
        rows = all_gather(own).cpu().numpy()
        return Round(rows[:, :middle].sum(0), rows[:, middle:end].max(0), rows[:, end:].view(np.uint8))
    for part, operation in ((own[:middle], dist.ReduceOp.SUM), (own[middle:end], dist.ReduceOp.MAX)):
        if len(part):
            dist.all_reduce(part, operation)
    words = (torch.cat([own[:end], all_gather(own[end:]).view(-1)]) if size else own).cpu().numpy()
    return Round(words[:middle], words[middle:end], words[end:].view(np.uint8).reshape(dist.get_world_size(), size))


def all_gather(own: torch.Tensor) -> torch.Tensor:
    """``[processes, len(own)]``."""
    gathered = own.new_empty(dist.get_world_size(), len(own))
    gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its deprecated name
    gather_into(gathered.view(-1), own)
    return gathered
