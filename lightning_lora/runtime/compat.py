"""Every use of a Lightning attribute that is private or undeclared, so that an upgrade has one place to check."""

from lightning.pytorch import LightningModule, Trainer


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, if it has been given to one."""
    try:
        return module.trainer
    except RuntimeError:
        return None
