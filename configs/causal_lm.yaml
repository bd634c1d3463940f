# What `lit-loss fit` runs with no arguments: a small transformer on Python's language reference.
# An update sees 32 rows: batch_size * accumulate_grad_batches * devices. Each overlay keeps that number.
seed_everything: 0
trainer:
  devices: 1
  accumulate_grad_batches: 2
  max_epochs: 2
model:
  class_path: lit_loss.models.CausalLM
  init_args:
    width: 128
    layers: 2
    heads: 4
    learning_rate: 0.003
    reduction: token_mean
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line
    batch_size: 16
    max_length: 128
