"""Distillation's mathematics: divergences, collation, the schedules' rules and the samples that they keep."""
