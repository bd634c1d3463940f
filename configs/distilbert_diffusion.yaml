# Fine-tunes a pretrained encoder as a denoiser. It needs the [hf] extra, and downloads 270 MB.
# For another encoder, such as answerdotai/ModernBERT-base, change both names.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 30
model:
  class_path: lit_loss.models.PretrainedDiffusionLM
  init_args:
    model_name: distilbert/distilbert-base-uncased
    learning_rate: 0.0001
    warmup_steps: 5
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line
    tokenizer_name: distilbert/distilbert-base-uncased
    global_batch_size: 32
    batch_size: 16
    max_length: 64
