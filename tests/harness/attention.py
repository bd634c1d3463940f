"""Random padded packs, and plain attention on them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_loss.functional.attention.visibility import Visibility
from lit_loss.functional.diffusion.blocks import block_diffusion_visibility

KINDS = ("causal", "both_ways", "blocks")
_BLOCK_SIZE = 3


def random_pack(rng, *, length, longest, has_gaps=True):
    """Two rows' ``(documents, positions, kept)``. Padding lies at the end and, with gaps, anywhere."""
    rows = []
    for _ in range(2):
        tokens, size = [], length - rng.randrange(length // 4)
        while len(tokens) < size:
            document = tokens[-1][0] + 1 if tokens else 0
            for position in range(rng.randint(longest // 2 + 1, longest) if rng.random() < 0.7 else 1):
                tokens += [(document, 0, 0)] * (has_gaps and rng.random() < 0.1) + [(document, position, 1)]
        rows.append(tokens[:size] + [(tokens[size - 1][0], 0, 0)] * (length - size))
    documents, positions, kept = torch.tensor(rows).unbind(2)
    return documents, positions, kept.bool()


def random_rows(kind, rng, *, device="cpu", **sizes):
    """A visibility, and the ``[rows, 1, length, length]`` mask that it stands for."""
    documents, positions, kept = (part.to(device) for part in random_pack(rng, **sizes))
    visible = (documents[:, :, None] == documents[:, None]) & kept[:, :, None] & kept[:, None]
    if kind != "blocks":
        visibility = Visibility.of(positions, kept, positions, is_causal=kind == "causal")
        return visibility, (visible.tril() if kind == "causal" else visible)[:, None]
    blocks = positions // _BLOCK_SIZE
    own, earlier = visible & (blocks[:, None] == blocks[:, :, None]), visible & (blocks[:, None] < blocks[:, :, None])
    visible = torch.cat([torch.cat([own, earlier], 2), torch.cat([own & False, own | earlier], 2)], 1)
    return block_diffusion_visibility(blocks, kept, documents), visible[:, None]


def vectors(visible, *, key_heads=4, width=16, **like):
    generator, (rows, _, length, _) = torch.Generator().manual_seed(0), visible.shape
    parts = (torch.randn(rows, length, heads, width, generator=generator) for heads in (4, key_heads, key_heads))
    return [part.to(**like).transpose(1, 2).requires_grad_() for part in parts]


def plain_attention(visible, query, key, value):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = (query @ key.mT / query.shape[3] ** 0.5).masked_fill(~visible, -1e4)
    return (scores.softmax(3) * visible) @ value


def assert_same_attention(attention, visible, parts, tolerance=1e-5):
    outputs = attention(*parts), plain_attention(visible, *(part.double() for part in parts))
    upstream = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)).to(outputs[0])
    results = ([output, *torch.autograd.grad(output, parts, upstream.to(output))] for output in outputs)
    for found, expected in zip(*results, strict=True):
        assert (found.double() - expected).norm() <= tolerance * expected.norm().clamp(min=1)


class LargestTensor(TorchDispatchMode):
    """The most elements that any operation has returned."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result
