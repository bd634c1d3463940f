# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/sequence_parallel.yaml
# Each rank holds half of every row. With --data.batch_size=0.5, a microbatch is one row over both.
trainer:
  devices: 2
  accumulate_grad_batches: 1
  strategy:
    class_path: lit_loss.ExactModelParallelStrategy
    init_args:
      sequence_parallel_size: 2
