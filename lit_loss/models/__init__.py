"""Ready LightningModules."""

from lit_loss.models.causal_lm import CausalLM
from lit_loss.models.diffusion_lm import DiffusionLM
from lit_loss.models.grpo_lm import DiffusionGRPOLM
from lit_loss.models.optimization.schedule import WarmupSchedule
from lit_loss.models.planner import PlannerHead
from lit_loss.models.pretrained_causal import PretrainedCausalLM
from lit_loss.models.pretrained_diffusion import PretrainedDiffusionLM
from lit_loss.models.pretrained_diffusion_preference import PretrainedDiffusionPreferenceLM
from lit_loss.models.pretrained_distilled import PretrainedDistilledLM
from lit_loss.models.pretrained_grpo import PretrainedGRPOLM
from lit_loss.models.pretrained_masked import PretrainedMaskedLM
from lit_loss.models.pretrained_preference import PretrainedPreferenceLM
from lit_loss.models.teacher import TeacherReward
from lit_loss.models.text_rewards import AnswerReward, FormatReward

__all__ = [
    "AnswerReward",
    "CausalLM",
    "DiffusionGRPOLM",
    "DiffusionLM",
    "FormatReward",
    "PlannerHead",
    "PretrainedCausalLM",
    "PretrainedDiffusionLM",
    "PretrainedDiffusionPreferenceLM",
    "PretrainedDistilledLM",
    "PretrainedGRPOLM",
    "PretrainedMaskedLM",
    "PretrainedPreferenceLM",
    "TeacherReward",
    "WarmupSchedule",
]
