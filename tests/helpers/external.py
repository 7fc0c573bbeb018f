"""LightningModules that know nothing of this package, as a user would write them."""

import torch
from lightning.pytorch import LightningModule
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_lora.datamodules import RowDataModule


def loss_fn(module, batch):
    """Return each row's loss. This is the ``loss_fn`` that the callbacks need for a ``PlainModule``."""
    return module.losses(batch)


class PlainModule(LightningModule):
    """A classifier of ``(inputs, labels)`` batches that is trained by SGD. A subclass sets ``network``.

    Args:
        seed: Random seed for the layers that the subclass makes. ``None`` leaves the random state alone.
    """

    learning_rate = 0.1

    def __init__(self, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)

    def losses(self, batch):
        """Return each row's loss, with shape ``(rows,)``."""
        inputs, labels = batch
        return cross_entropy(self.network(inputs), labels, reduction="none")

    def training_step(self, batch):
        return self.losses(batch).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


class MLPClassifier(PlainModule):
    """A classifier of 4 features into 3 classes, with an in-place activation and dropout."""

    def __init__(self, bias=False):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 6, bias), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 3, bias))


class ConvClassifier(PlainModule):
    """A classifier of ``(1, 3, 3)`` images into 3 classes, with batch normalisation and dropout."""

    def __init__(self):
        super().__init__()
        self.network = self.new_network()

    @staticmethod
    def new_network():
        """Return a network with new random weights."""
        return nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3))


class ScheduledClassifier(PlainModule):
    """A classifier of 4 features into 3 classes, whose schedule fails if it gets more steps than it was made for."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def validation_step(self, batch):
        self.log("val_loss", self.losses(batch).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class PeftClassifier(PlainModule):
    """A classifier of 4 features with a peft adapter. Its schedule sets the rate to 0 after an epoch."""

    def __init__(self, learning_rate=0.03):
        super().__init__()
        self.learning_rate = learning_rate
        config = LoraConfig(r=2, target_modules=["0", "3"], modules_to_save=["5"])
        self.network = get_peft_model(self.base_network(), config)

    @staticmethod
    def base_network():
        """Return the network without its adapter, always with the same weights."""
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def validation_step(self, batch):
        self.log("val/loss", self.losses(batch).mean())

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, self.learning_rate, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.0)]


class HuggingFaceModule(LightningModule):
    """A module around a Hugging Face model, which it builds late, as the modules of large models do.

    Args:
        build: A function that returns the model.
        build_teacher: A function that returns a second model, which is frozen.
    """

    def __init__(self, build, build_teacher=None):
        super().__init__()
        self.build = build
        self.build_teacher = build_teacher

    def configure_model(self):
        if hasattr(self, "model"):
            return
        torch.manual_seed(0)
        self.model = self.build()
        if self.build_teacher:
            self.teacher = self.build_teacher().requires_grad_(False)

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def feature_data():
    """Return 21 training and 5 validation rows of 4 features and one of 3 labels, in batches of 3."""
    inputs = torch.randn(26, 4, generator=torch.Generator().manual_seed(0))
    rows = [(features, index % 3) for index, features in enumerate(inputs)]
    return RowDataModule(rows[:21], rows[21:], batch_size=3, seed=0)
