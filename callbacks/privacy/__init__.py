"""The callback that trains with differential privacy, and its parts."""
