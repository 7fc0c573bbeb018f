# Overlay: federated rounds with FedHFT, over ten clients that each get a random share of the rows.
# See --federated.partition for other clients, and --federated.aggregator for other rules.
federated:
  class_path: lightning_lora.callbacks.FederatedRounds
