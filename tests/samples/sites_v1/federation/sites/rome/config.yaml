seed_everything: 0
trainer:
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
model:
  class_path: lightning_lora.LoRACausalLM
  init_args:
    model_name_or_path: base
    lora:
      r: 2
      lora_dropout: 0.1
    learning_rate: 0.005
    weight_decay: 0.0
    warmup_fraction: 0.05
    train_all_weights: false
    activation_checkpointing: false
    allow_other_base: false
    max_new_tokens: 256
data:
  class_path: lightning_lora.datamodules.PromptDataModule
  init_args:
    text_unit: line
    template: plain
    batch_size: 256
federated:
  class_path: lightning_lora.callbacks.FederatedRounds
  init_args:
    aggregator: auto
    rounds: 2
    sample_rate: 1.0
    local_epochs: 1
    local_schedule: constant
    round_decay: 1.0
    evaluate_every_n_rounds: 1
    contribution: true
privacy:
  class_path: lightning_lora.callbacks.DifferentialPrivacy
  init_args:
    epsilon: 3.0
    max_grad_norm: 1.0
