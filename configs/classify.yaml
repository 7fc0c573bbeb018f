# Fine-tune a classifier or a regressor with LoRA, on labelled texts or pairs of texts.
# Add --model.model_name_or_path and --data.train.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRAClassifier
  init_args:
    lora:
      target_modules: all-linear
data:
  class_path: lightning_lora.datamodules.ClassificationDataModule
  init_args:
    batch_size: 16
