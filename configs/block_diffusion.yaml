# Block diffusion on Python's language reference: 4 bytes at a time, given the clean text before them.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 4
model:
  class_path: lit_loss.models.DiffusionLM
  init_args:
    width: 128
    layers: 2
    heads: 4
    learning_rate: 0.003
    block_size: 4
    end_token_id: 256  # fills a document's last block, so that the model learns where to stop
    eval_draws: 2
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line
    global_batch_size: 32
    batch_size: 16
    max_length: 64
