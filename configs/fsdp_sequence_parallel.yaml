# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/fsdp_sequence_parallel.yaml
# Two pairs of sequence-parallel ranks, with FSDP2 over all four.
trainer:
  devices: 4
  accumulate_grad_batches: 1
  strategy:
    class_path: lit_loss.ExactModelParallelStrategy
    init_args:
      sequence_parallel_size: 2
data:
  init_args:
    batch_size: 8
