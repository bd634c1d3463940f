"""A GFlowNet on torchgfn's hypergrid: ``lit-loss fit --config configs/hypergrid.yaml``, run in the checkout.

A trajectory starts in a corner, steps along one axis at a time, and exits at a cell. The sampler learns to exit at each
cell in proportion to its reward. torchgfn supplies the moves, the masks and the rewards.
"""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from gfn.gym import HyperGrid
from torch import nn
from torch.utils.data import DataLoader

from lit_loss import BalanceLossMixin

VALIDATION = 2**31  # in place of an update's index, so that every validation draws the same noise


class Network(nn.Module):
    """From ``[..., ndim]`` cells to forward logits (the last is the exit's), backward logits and the log-flow."""

    def __init__(self, ndim, height, width):
        super().__init__()
        self.ndim, self.height = ndim, height
        self.embedding = nn.Embedding(ndim * height, width)
        self.layers = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2 * ndim + 2))

    def forward(self, cells):
        offsets = self.height * torch.arange(self.ndim, device=cells.device)
        outputs = self.layers(self.embedding(cells + offsets).sum(-2))
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs[..., : self.ndim + 1], outputs[..., self.ndim + 1 : -1], outputs[..., -1]


class HypergridSampler(BalanceLossMixin, L.LightningModule):
    """Trains on its own rollouts. A batch from the loader is only a tensor of sample ids.

    Args:
        ndim: The grid's axes.
        height: The cells along each axis.
        width: The network's hidden units.
        learning_rate: Adam's.
        seed: Keys the rollouts.
    """

    def __init__(
        self, ndim: int = 2, height: int = 16, width: int = 128, learning_rate: float = 0.003, seed: int = 0, **kwargs
    ):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.env = HyperGrid(ndim=ndim, height=height)
        self.net = Network(ndim, height, width)
        self.ndim, self.height, self.learning_rate, self.seed = ndim, height, learning_rate, seed
        self.longest = ndim * (height - 1) + 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)

    def prepare_window(self, microbatches, window):
        # One rollout for the whole window, since without gradients its rows take little memory.
        rollout = self.roll_out(torch.cat(microbatches), window.index)
        sizes = [len(sample_ids) for sample_ids in microbatches]
        parts = {name: values.split(sizes) for name, values in rollout.items()}
        return [{name: part[i] for name, part in parts.items()} for i in range(len(sizes))]

    def balance_inputs(self, batch):
        forward, backward, log_flows = self.net(batch["cells"])
        actions = batch["actions"][..., None]
        log_pf = masked_log_softmax(forward, batch["forward_masks"]).gather(-1, actions)
        # A move is undone from the cell that it led to. The exit can be undone in only one way, so it scores 0.
        undoing = masked_log_softmax(backward, batch["backward_masks"]).roll(-1, dims=1)
        log_pb = F.pad(undoing, (0, 1)).gather(-1, actions)
        return {
            "log_pf": log_pf[..., 0],
            "log_pb": log_pb[..., 0],
            "log_flows": log_flows,
            "log_rewards": batch["log_rewards"],
        }

    def validation_step(self, sample_ids):
        rollout = self.roll_out(sample_ids.cpu(), VALIDATION)
        return super().validation_step({name: values.to(self.device) for name, values in rollout.items()})

    def on_validation_epoch_end(self):
        self.log("val_l1", self.l1_distance(), prog_bar=True, sync_dist=True)

    @torch.no_grad()
    def roll_out(self, sample_ids, update):
        """One trajectory per id. Its noise depends on the seed, the update and the id, never on the other rows."""
        generators = [np.random.default_rng([self.seed, update, sample_id]) for sample_id in sample_ids.tolist()]
        noise = torch.from_numpy(np.stack([generator.random(self.longest) for generator in generators]))
        cells = torch.zeros(len(sample_ids), self.ndim, dtype=torch.long)
        is_running = torch.ones(len(sample_ids), dtype=torch.bool)
        steps = []
        # No early stop: under ZeRO-3 every rank must run the network equally often.
        for draws in noise.T:
            states = self.env.states_from_tensor(cells)
            below = self.policy(states).cumsum(-1)[:, :-1]
            actions = (below <= draws[:, None]).sum(-1).where(is_running, self.ndim)
            steps.append((cells, actions, states.forward_masks, states.backward_masks))
            is_running = actions != self.ndim
            cells = cells.clone()
            cells[is_running] = self.move(cells[is_running], actions[is_running])
        names = ("cells", "actions", "forward_masks", "backward_masks")
        rollout = {name: torch.stack(part, 1) for name, part in zip(names, zip(*steps, strict=True), strict=True)}
        log_rewards = self.env.log_reward(self.env.states_from_tensor(cells))
        return rollout | {"lengths": cells.sum(-1) + 1, "log_rewards": log_rewards}

    def policy(self, states):
        """The probability of each action, on the host."""
        logits = self.net(states.tensor.to(self.device))[0].cpu().double()
        return masked_log_softmax(logits, states.forward_masks).exp()

    def move(self, cells, actions):
        moved = self.env.step(self.env.states_from_tensor(cells), self.env.actions_from_tensor(actions[:, None]))
        return moved if isinstance(moved, torch.Tensor) else moved.tensor  # torchgfn 2 returns states

    def all_states(self):
        cells = torch.cartesian_prod(*[torch.arange(self.height)] * self.ndim)
        return self.env.states_from_tensor(cells.view(-1, self.ndim))

    @torch.no_grad()
    def exit_probabilities(self):
        """The chance of ending at each of :meth:`all_states`, summed over every path and so free of sampling error."""
        policy = self.policy(self.all_states()).view(*[self.height] * self.ndim, -1)
        arriving, visits = torch.zeros_like(policy[..., 0]), 0
        arriving[(0,) * self.ndim] = 1
        for _ in range(self.longest):
            visits = visits + arriving
            # Nothing wraps around, since a move off the grid has probability 0.
            arriving = sum((arriving * policy[..., axis]).roll(1, axis) for axis in range(self.ndim))
        return (visits * policy[..., -1]).flatten()

    def l1_distance(self):
        """Σ |P(cell) - R(cell) / Z|, which lies between 0 and 2."""
        target = self.env.log_reward(self.all_states()).double().softmax(0)
        return (self.exit_probabilities() - target).abs().sum().item()


class SampleIds(L.LightningDataModule):
    """The ids of the trajectories to draw.

    Args:
        batch_size: Trajectories in a microbatch.
        train_size: Trajectories in an epoch.
        val_size: Trajectories in a validation.
    """

    def __init__(self, batch_size: int = 16, train_size: int = 3200, val_size: int = 64):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(range(self.hparams.train_size), self.hparams.batch_size)

    def val_dataloader(self):
        return DataLoader(range(self.hparams.val_size), self.hparams.batch_size)


def masked_log_softmax(logits, is_allowed):
    return logits.masked_fill(~is_allowed, -torch.inf).log_softmax(-1)
