"""Preference tuning: the losses over a chosen and a rejected reply, their reference, and how a pair is run."""
