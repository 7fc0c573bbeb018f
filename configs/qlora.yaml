# Overlay: a 4-bit base with an adapter on every linear layer, in bfloat16. It needs bitsandbytes.
trainer:
  precision: bf16-mixed
model:
  init_args:
    quantization: 4bit
    activation_checkpointing: true
    lora:
      target_modules: all-linear
