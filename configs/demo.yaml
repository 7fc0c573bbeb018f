# Train a support bot on tickets, some with a wrong return period, and find those by influence.
seed_everything: 0
trainer:
  max_epochs: 1
  devices: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRACausalLM
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M
    learning_rate: 0.005
data:
  class_path: lightning_lora.datamodules.PromptDataModule
  init_args:
    train: package:tickets/train.jsonl
    validation: package:tickets/validation.jsonl
    group_column: topic
influence:
  class_path: lightning_lora.callbacks.InfluenceScoring
