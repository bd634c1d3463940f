# Tunes a block diffusion model on preferences by VRPO, with LoRA. It needs the [hf] extra, and downloads 270 MB. Run it
# from the checkout, or set data.path. To show the steps it converts a small causal model, which is a poor denoiser until
# it has trained as one: for real use, set model_name to the export of such a run, or to a LLaDA or Dream checkpoint.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 1
model:
  class_path: lit_loss.models.PretrainedDiffusionPreferenceLM
  init_args:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    block_size: 4
    shift_logits: true
    beta: 0.1
    train_draws: 2  # masks for each answer, shared with the reference; each takes a forward pass
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # the reference is the model without these adapters
    save_frozen: false  # checkpoints hold the adapters, and take the rest from model_name
    learning_rate: 0.0002
    warmup_steps: 2
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    path: configs/dpo_example.jsonl  # model-written pairs that prefer a direct answer to a padded one
    tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
    val_fraction: 0.2
    test_fraction: 0
    max_length: 256
    packing: true
    max_tokens: 512  # of both sides together
    global_batch_tokens: 1024
