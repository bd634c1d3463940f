# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/zero2.yaml
trainer:
  devices: 2
  accumulate_grad_batches: 1
  strategy: exact_deepspeed_stage_2
