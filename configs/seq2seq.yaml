# Fine-tune a sequence-to-sequence model, such as T5 or BART, with LoRA.
# Add --model.model_name_or_path and --data.train. Every validation generates answers, for ROUGE-L and exact match.
seed_everything: 0
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
model:
  class_path: lightning_lora.LoRASeq2SeqLM
  init_args:
    answer_metrics: true
    lora:
      target_modules: all-linear
data:
  class_path: lightning_lora.datamodules.PromptDataModule
