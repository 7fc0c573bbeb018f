# Overlay: when training ends, score every training row's influence on the validation rows.
influence:
  class_path: lightning_lora.callbacks.InfluenceScoring
