"""Types and helpers that every other package uses. Nothing here imports Lightning."""
