# Fine-tunes a small chat model with LoRA, scoring only the assistant's turns. It needs the [hf] extra, and downloads
# 270 MB. Run it from the checkout, or set data.path.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 1
model:
  class_path: lit_loss.models.PretrainedCausalLM
  init_args:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # null trains every weight; lower the rate for that
    save_frozen: false  # checkpoints hold the adapters, and take the rest from model_name
    learning_rate: 0.001
    warmup_steps: 2
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    path: configs/sft_example.jsonl  # model-written chats that teach one style of answer
    tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
    val_fraction: 0.15
    test_fraction: 0
    max_length: 256
    overlong: truncate
    packing: true
    max_tokens: 256
    global_batch_tokens: 512
