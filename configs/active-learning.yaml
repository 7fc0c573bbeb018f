# Overlay: train on a few rows, add those that the model is least sure of, and train again.
# Where rows have no labels, each round writes those to label and stops.
active_learning:
  class_path: lightning_lora.callbacks.ActiveLearning
