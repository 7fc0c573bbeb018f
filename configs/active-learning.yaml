# Overlay: train on a few rows, add the rows that the model is least sure of, and train again.
# If rows have no labels, each round writes the rows for people to label, and then stops.
active_learning:
  class_path: lightning_lora.callbacks.ActiveLearning
