"""Half precision, also on a CPU."""

import torch
from lightning.pytorch.plugins import MixedPrecision

# Rounding alone, in the forward pass, the gradient and the stored weight. A wrong scale is 25% or more.
BFLOAT16, FLOAT16 = 3e-2, 4e-3


def scaled_float16(scale, device="cpu"):
    # "16-mixed" would become bfloat16 on a CPU.
    return [MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=scale, backoff_factor=2.0**-20))]
