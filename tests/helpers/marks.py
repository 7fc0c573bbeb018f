"""Choosing which cases of a test run on every change, and which only in ``make soak``."""

import pytest


def soak(*values, **options):
    """Return a case for ``pytest.mark.parametrize`` that only ``make soak`` runs."""
    return pytest.param(*values, marks=pytest.mark.soak, **options)


def soak_except(values, *kept):
    """Return the values as cases, of which ``make test`` runs only those in ``kept``."""
    return [value if value in kept else soak(value) for value in values]
