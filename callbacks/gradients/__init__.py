"""The ``GradientCapture`` callback, and the capture session that it shares with ``InfluenceScoring``.

To *capture* is to compute each training row's own gradient. A *store* is a folder that holds such gradients, with a
``manifest.json`` that describes them.
"""
