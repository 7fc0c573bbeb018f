"""Helpers that connect the package to a Trainer's processes, folder, loggers and terminal."""
