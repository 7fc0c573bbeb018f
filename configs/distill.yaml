# Distil a frozen teacher into a causal language model. A teacher with another tokenizer teaches by its answers.
# Add --model.teacher, --model.model_name_or_path and --data.train.
# --model.schedule chooses whose answers are trained on, and --model.divergence chooses the loss.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.Distiller
  init_args:
    answer_metrics: true
    lora:
      target_modules: all-linear
data:
  class_path: lightning_lora.datamodules.DistillationDataModule
