"""Turning examples into token ids, and caching those on disk."""
