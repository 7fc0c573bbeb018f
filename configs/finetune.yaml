# LoRA fine-tuning of a causal language model.
# Add --model.model_name_or_path and --data.train.
# It trains for three epochs unless --trainer.max_epochs or --trainer.max_steps says otherwise.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRACausalLM
data:
  class_path: lightning_lora.datamodules.PromptDataModule
