"""Opacus as the reference for private training."""

import warnings


def opacus_epsilon(history, delta=1e-5):
    """Return the epsilon of Opacus's accountant, after stepping it through ``(noise, sample rate, steps)`` entries."""
    from lightning_lora.compat.opacus import prv_epsilon

    prv_epsilon([(2, 1, 1)], delta)  # This imports Opacus without letting it change the root logger.
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    for noise_multiplier, sample_rate, steps in history:
        for _ in range(steps):
            accountant.step(noise_multiplier=noise_multiplier, sample_rate=sample_rate)
    with warnings.catch_warnings(action="ignore"):
        return accountant.get_epsilon(delta)


def history_of(ledger):
    """Return the entries of one ledger of ``privacy.json``, as ``opacus_epsilon`` takes them."""
    return [(entry["noise_multiplier"], entry["sample_rate"], entry["steps"]) for entry in ledger["history"]]
