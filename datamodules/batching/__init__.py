"""Planning batches of row ids, and serving them through a ``DataLoader``."""
