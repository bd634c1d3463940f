# An overlay: lit-loss fit --config configs/causal_lm.yaml --config configs/muon.yaml
# Muon trains the hidden layers' matrices, and AdamW the embeddings, the head, the norms and the biases.
optimizer:
  class_path: torch.optim.Muon
  init_args:
    adjust_lr_fn: match_rms_adamw  # steps of AdamW's size, so that both use the model's learning_rate and weight_decay
