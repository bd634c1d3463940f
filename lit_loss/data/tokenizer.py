"""A tokenizer that needs no download: a token is a UTF-8 byte, and one more id marks a document's ends."""

import numpy as np
import torch
from torch import Tensor

DOCUMENT_BOUNDARY = 256
BYTE_VOCAB_SIZE = 257


def encode(document: str) -> Tensor:
    """The document's bytes between two boundary tokens."""
    ids = np.frombuffer(document.encode(), dtype=np.uint8).astype(np.int16)
    return torch.from_numpy(np.pad(ids, 1, constant_values=DOCUMENT_BOUNDARY))
