# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/tensor_parallel.yaml
# Both ranks get the same rows, and each holds half of the heads and of the vocabulary.
trainer:
  devices: 2
  accumulate_grad_batches: 2
  strategy:
    class_path: lit_loss.ExactModelParallelStrategy
    init_args:
      tensor_parallel_size: 2
