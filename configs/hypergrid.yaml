# A GFlowNet on torchgfn's hypergrid. Install torchgfn, and run it in the checkout, where `examples` is found.
# An update sees 32 trajectories: batch_size * accumulate_grad_batches * devices. Each overlay keeps that number.
seed_everything: 0
trainer:
  devices: 1
  accumulate_grad_batches: 2
  max_epochs: 6
model:
  class_path: examples.hypergrid.HypergridSampler
  init_args:
    ndim: 2
    height: 16
    width: 128
    learning_rate: 0.003
    seed: 0
    weighting: geometric_within
    lamda: 0.9
data:
  class_path: examples.hypergrid.SampleIds
  init_args:
    batch_size: 16
    train_size: 3200  # 100 updates
    val_size: 64
