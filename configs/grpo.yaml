# A planner learns which digits of a sum can be written at once. In the same folder, run grpo_denoiser.yaml first.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 320
  gradient_clip_val: 1.0
  val_check_interval: 40
  log_every_n_steps: 10
model:
  class_path: lit_loss.models.DiffusionGRPOLM
  init_args:
    denoiser_path: lightning_logs/grpo_denoiser.ckpt
    width: 48
    layers: 2
    heads: 4
    learning_rate: 0.002
    warmup_steps: 5
    weight_decay: 0.0
    max_new_tokens: 9
    group_size: 8
    warm_start_steps: 40
    kl_coefficient: 0.05
    rewards:
      right: lit_loss.data.sums.adds_up
      steps: lit_loss.step_penalty
    reward_weights:
      steps: 1.0
data:
  class_path: lit_loss.data.sums.Sums
  init_args:
    global_batch_size: 8
    batch_size: 8
