# Pre-train the CAT transformer at the paper's size, on 15 billion tokens.
# Add --data.train. Each update should have 128 sequences, so divide accumulate_grad_batches by the number of devices.
seed_everything: 0
trainer:
  max_steps: 28610
  accumulate_grad_batches: 64
  val_check_interval: 16000
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  precision: bf16-mixed
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 250
model:
  class_path: lightning_lora.CATLanguageModel
  init_args:
    variant: published
    context: 4096
    layers: 12
    width: 2048
    heads: 32
    learning_rate: 0.0008
    warmup_fraction: 0.01747  # The warm-up takes 500 updates.
data:
  class_path: lightning_lora.datamodules.TokenDataModule
  init_args:
    tokenizer: openai-community/gpt2
    batch_size: 2
