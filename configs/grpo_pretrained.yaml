# Trains a small model by GRPO, with LoRA, to finish a sum with its result alone. It needs the [hf] extra, and downloads
# 270 MB. For prompts of your own, add --data.dataset=null --data.path=prompts.jsonl.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 12
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  num_sanity_val_steps: 0
model:
  class_path: lit_loss.models.PretrainedGRPOLM
  init_args:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    # With these two, a causal model is a denoiser as it is. For larger blocks, train it as PretrainedDiffusionLM first,
    # and give its block size here, and its export both here and as the data's tokenizer_name.
    block_size: 1
    shift_logits: true
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}  # the reference is the model without these adapters
    save_frozen: false  # checkpoints hold the adapters and the planner, and take the rest from model_name
    learning_rate: 0.0005
    warmup_steps: 2
    max_new_tokens: 3
    rollout_stop: true
    rollout_top_k: 20
    group_size: 6
    kl_coefficient: 0.01
    rewards:
      right:
        class_path: lit_loss.models.AnswerReward
      bare:
        class_path: lit_loss.models.FormatReward
        init_args: {pattern: '\d\.?'}  # one digit
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    dataset:
      - {prompt: "2 + 3 =", answer: 5}
      - {prompt: "4 + 4 =", answer: 8}
      - {prompt: "1 + 6 =", answer: 7}
      - {prompt: "9 - 3 =", answer: 6}
      - {prompt: "7 - 5 =", answer: 2}
      - {prompt: "3 * 3 =", answer: 9}
      - {prompt: "2 * 2 =", answer: 4}
      - {prompt: "8 - 7 =", answer: 1}
      - {prompt: "6 / 2 =", answer: 3}
      - {prompt: "5 + 1 =", answer: 6}
      - {prompt: "7 + 2 =", answer: 9}
      - {prompt: "8 - 4 =", answer: 4}
    prompts: true  # so that the lines of a text file are prompts too, and not answers
    tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
    val_fraction: 0.3
    test_fraction: 0
    max_length: 256
    batch_size: 2
    global_batch_size: 2
