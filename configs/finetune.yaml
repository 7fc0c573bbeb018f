# Fine-tune a causal language model with LoRA.
# Add --model.model_name_or_path and --data.train.
# Training takes three epochs, unless you set --trainer.max_epochs or --trainer.max_steps.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRACausalLM
data:
  class_path: lightning_lora.datamodules.PromptDataModule
