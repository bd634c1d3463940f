"""Linear layers with their product turned round."""

import pytest
import torch
from torch import nn

from lit_loss.network.few_tokens import with_weights_first


class Doubles(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 4, 6), (2, 3, 6), (0, 6), (6,)], ids=str)
def test_the_outputs_are_the_layers_own_and_the_layers_are_left_as_they_were(shape, dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 5), Doubles(5, 4), nn.Linear(4, 3, bias=False)).to(dtype)
    net[0].register_forward_hook(lambda _, inputs, output: output + 1)
    inputs = torch.randn(shape).to(dtype)
    with with_weights_first(net, 4, inputs.device):
        found = net(inputs)
    torch.testing.assert_close(found, net(inputs))
    assert found.is_contiguous()
    assert not any("forward" in vars(layer) for layer in net)
