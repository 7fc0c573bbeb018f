# Overlay: train across ten clients, which each get a random share of the rows.
# --federated.partition divides the rows in other ways, and --federated.aggregator chooses how updates are combined.
federated:
  class_path: lightning_lora.callbacks.FederatedRounds
