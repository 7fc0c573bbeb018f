# Overlay: train on the 11% of the rows that S2L selects from the losses of a small proxy model.
# Add --active_learning.proxy. S2L shares the budget evenly among the rows' sources, which it reads from a column
# called source. If they are in another column, name it as --data.group_column. Without one, it finds them by the
# rows' words.
active_learning:
  class_path: lightning_lora.callbacks.ActiveLearning
  init_args:
    strategy: s2l
    rounds: 1
    initial_size: 0.11
