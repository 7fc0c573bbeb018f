"""The parts of ``ActiveLearning``."""
