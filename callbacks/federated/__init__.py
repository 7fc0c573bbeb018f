"""The parts of ``FederatedRounds``."""
