"""The ``FederatedRounds`` callback and its parts."""
