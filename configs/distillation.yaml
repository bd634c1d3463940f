# Teaches DistilGPT2 the distributions of GPT-2, on Python's language reference. It needs the [hf] extra, and
# downloads 900 MB.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 20
  gradient_clip_val: 1.0
  log_every_n_steps: 1
model:
  class_path: lit_loss.models.PretrainedDistilledLM
  init_args:
    model_name: distilbert/distilgpt2
    teacher_name: openai-community/gpt2  # any causal model with the same tokenizer
    temperature: 2.0
    token_loss_weight: 0.5  # 0 learns from the teacher alone
    learning_rate: 0.0001
    warmup_steps: 2
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    # path: my.txt  # a text file with one document per line
    tokenizer_name: distilbert/distilgpt2
    max_length: 128
    packing: true
    max_tokens: 256
    global_batch_tokens: 512
