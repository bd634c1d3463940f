# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/fsdp_tensor_parallel.yaml
# Two pairs of tensor-parallel ranks, with FSDP2 between the pairs.
trainer:
  devices: 4
  accumulate_grad_batches: 1
  strategy:
    class_path: lit_loss.ExactModelParallelStrategy
    init_args:
      tensor_parallel_size: 2
