"""Our losses equal torchgfn's on the trajectories that it samples."""

import pytest
import torch
from gfn.gflownet import DBGFlowNet, SubTBGFlowNet, TBGFlowNet
from gfn.gym import HyperGrid
from gfn.modules import DiscretePolicyEstimator, ScalarEstimator
from torch import nn

from lit_loss.functional import detailed_balance, subtrajectory_balance, trajectory_balance
from tests.harness.balance_reference import assert_same, each_weighting
from tests.harness.exactness import FLOAT32


class Sampled:
    """torchgfn's estimators, its trajectories, and those as our arguments."""

    def __init__(self):
        self.env = env = HyperGrid(ndim=2, height=5)
        size = env.preprocessor.output_dim
        self.pf = DiscretePolicyEstimator(nn.Linear(size, 3), 3, env.preprocessor)
        self.pb = DiscretePolicyEstimator(nn.Linear(size, 2), 3, env.preprocessor, is_backward=True)
        self.flow = ScalarEstimator(nn.Linear(size, 1), env.preprocessor)
        gflownet = SubTBGFlowNet(self.pf, self.pb, self.flow)
        self.trajectories = trajectories = gflownet.sample_trajectories(env, 32, save_logprobs=False)
        log_pf, log_pb = gflownet.get_pfs_and_pbs(trajectories)
        self.log_flows = gflownet.calculate_log_state_flows(env, trajectories, log_pf).T  # -inf in the padding
        self.inputs = {"log_pf": log_pf.T, "log_pb": log_pb.T}
        self.inputs |= {"log_rewards": trajectories.log_rewards, "lengths": trajectories.when_is_done}


@pytest.fixture(scope="module")
def sampled():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sampled = Sampled()
    assert {1, 2, 5} <= set(sampled.inputs["lengths"].tolist())
    return sampled


@pytest.mark.parametrize("lamda", [0.9, 1.7])
@each_weighting
def test_subtrajectory_balance(sampled, weighting, lamda):
    theirs = SubTBGFlowNet(sampled.pf, sampled.pb, sampled.flow, weighting=weighting, lamda=lamda)
    ours = subtrajectory_balance(log_flows=sampled.log_flows, **sampled.inputs, weighting=weighting, lamda=lamda)
    assert_same(ours.local_value(), theirs.loss(sampled.env, sampled.trajectories), theirs.parameters(), FLOAT32)


def test_trajectory_balance(sampled):
    theirs = TBGFlowNet(sampled.pf, sampled.pb, logZ=0.4)
    ours = trajectory_balance(log_z=theirs.logZ, **sampled.inputs)
    assert_same(ours.local_value(), theirs.loss(sampled.env, sampled.trajectories), theirs.parameters(), FLOAT32)


def test_detailed_balance(sampled):
    theirs = DBGFlowNet(sampled.pf, sampled.pb, sampled.flow)
    expected = theirs.loss(sampled.env, theirs.to_training_samples(sampled.trajectories))
    ours = detailed_balance(log_flows=sampled.log_flows, **sampled.inputs)
    assert_same(ours.local_value(), expected, theirs.parameters(), FLOAT32)
