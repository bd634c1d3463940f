# Teaches a small chat model to call tools, with LoRA. docs/fine-tuning.md says where to get the data.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 30
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  num_sanity_val_steps: 0
model:
  class_path: lit_loss.models.PretrainedCausalLM
  init_args:
    model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
    learning_rate: 0.002
    warmup_steps: 3
data:
  class_path: lit_loss.data.TextDataModule
  init_args:
    path: glaive_toolcall_en_demo.json
    tokenizer_name: HuggingFaceTB/SmolLM2-135M-Instruct
    # The model's own template has no place for tools or calls.
    chat_template: |-
      {% if tools %}
      <|im_start|>system
      Tools: {{ tools | tojson }}<|im_end|>
      {% endif %}
      {% for message in messages %}
      <|im_start|>{{ message.role }}
      {{ message.content }}{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>
      {% endfor %}
      {% if add_generation_prompt %}
      <|im_start|>assistant
      {% endif %}
    val_fraction: 0.03
    test_fraction: 0
    max_length: 512
    overlong: truncate
    packing: true
    global_batch_tokens: 1536
