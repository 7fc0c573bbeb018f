"""Recognising what a record holds, and laying it out as the model's text."""
