"""Per-row gradients: which blocks a model has, how one backward pass gives every row's gradient, and their files."""

__all__: list[str] = []
