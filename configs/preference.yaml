# Teach a causal language model to prefer each pair's chosen reply to its rejected one, with DPO and LoRA.
# Add --model.model_name_or_path, or --model.adapter to go on from fine-tuning, and --data.train.
# --model.loss chooses between dpo, ipo and simpo.
# Training takes one epoch, unless you set --trainer.max_epochs or --trainer.max_steps.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRAPreferenceLM
data:
  class_path: lightning_lora.datamodules.PreferenceDataModule
