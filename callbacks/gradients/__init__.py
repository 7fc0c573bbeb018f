"""The ``GradientCapture`` callback, and the capture that it shares with ``InfluenceScoring``."""
