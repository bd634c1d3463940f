# A small transformer learns to fill in masked bytes of Python's language reference.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 8
model:
  class_path: lit_loss.models.DiffusionLM
  init_args:
    width: 128
    layers: 2
    heads: 4
    learning_rate: 0.003
    estimator: count
    eval_draws: 2
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line
    global_batch_size: 32
    batch_size: 16
    max_length: 64
