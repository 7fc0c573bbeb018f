"""Recognising what a record's columns hold, and laying that out as the text that a model sees."""
