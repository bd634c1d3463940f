# Converts a small causal model to block diffusion, 4 tokens at a time, with LoRA. It needs the [hf] extra, and
# downloads 270 MB. This short run only starts the conversion: a usable model needs far more text and updates.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 32
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lit_loss.models.PretrainedDiffusionLM
  init_args:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    block_size: 4  # null looks both ways over the whole document
    shift_logits: true  # each position goes on predicting the next token, as it was pretrained to
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # null trains every weight; lower the rate for that
    save_frozen: false  # checkpoints hold the adapters and the mask's row, and take the rest from model_name
    learning_rate: 0.001
    warmup_steps: 4
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line, or a file of chats
    tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
    val_fraction: 0.02
    max_length: 128
    packing: true
    max_tokens: 256
    global_batch_tokens: 256
