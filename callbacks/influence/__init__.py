"""The ``InfluenceScoring`` callback and its parts."""
