# Overlay: train on the 11% of the rows that S2L selects, by the losses of a small proxy model.
# Add --active_learning.proxy, and --data.group_column if the rows' sources are not in a column named source.
active_learning:
  class_path: lightning_lora.callbacks.ActiveLearning
  init_args:
    strategy: s2l
    rounds: 1
    initial_size: 0.11
