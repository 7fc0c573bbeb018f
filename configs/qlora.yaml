# Overlay: use a 4-bit base model, an adapter on every linear layer, and bfloat16. Needs bitsandbytes.
trainer:
  precision: bf16-mixed
model:
  init_args:
    quantization: 4bit
    activation_checkpointing: true
    lora:
      target_modules: all-linear
