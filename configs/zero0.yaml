# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/zero0.yaml
trainer:
  devices: 2
  accumulate_grad_batches: 1
  strategy:
    class_path: lit_loss.ExactDeepSpeedStrategy
    init_args:
      stage: 0
