# Overlay: train with differential privacy for each row. Set the budget with --privacy.epsilon.
# The noise is added once for each update, so private training needs large batches and a high learning rate.
trainer:
  max_epochs: 10
model:
  init_args:
    learning_rate: 0.005
data:
  init_args:
    batch_size: 256
privacy:
  class_path: lightning_lora.callbacks.DifferentialPrivacy
