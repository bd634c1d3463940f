# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/fsdp.yaml
trainer:
  devices: 2
  accumulate_grad_batches: 1
  strategy: exact_fsdp
