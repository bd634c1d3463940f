# The denoiser that grpo.yaml starts from. It learns to write a number as a sum, as in 7352=4121+3231.
seed_everything: 0
trainer:
  devices: 1
  max_steps: 1200
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: lightning_logs, filename: grpo_denoiser, enable_version_counter: false}
model:
  class_path: lit_loss.models.DiffusionLM
  init_args:
    width: 48
    layers: 2
    heads: 4
    learning_rate: 0.006
data:
  class_path: lit_loss.data.sums.Sums
  init_args:
    global_batch_size: 60
    batch_size: 60
