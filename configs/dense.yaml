# Pre-train CAT's dense baseline on the bytes of a text, in minutes on a CPU.
# Add --data.train. To train on tokens in place of bytes, name a Hugging Face tokenizer as --data.tokenizer.
seed_everything: 0
trainer:
  max_steps: 1000
  val_check_interval: 250
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  log_every_n_steps: 20
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 250
model:
  class_path: lightning_lora.DenseLanguageModel
data:
  class_path: lightning_lora.datamodules.TokenDataModule
