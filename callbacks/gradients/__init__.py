"""The ``GradientCapture`` callback, and the capture session that it shares with ``InfluenceScoring``."""
