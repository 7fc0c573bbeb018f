# Overlay: when training ends, find the training rows that are wrong.
audit:
  class_path: lightning_lora.callbacks.DataAudit
