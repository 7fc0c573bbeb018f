"""How a callback changes the way in which a module makes its optimizer steps."""


class UpdatePolicy:
    """Controls a module's optimizer steps. ``RowLossModule.use_update_policy`` installs it.

    This base class is ordinary data-parallel training.

    Attributes:
        is_local: Whether each process trains weights of its own, as a federated client does. The loss is then
            averaged over this process's targets only, and dropout draws from the global random state. The module
            neither saves nor tracks its best weights during training, because they are not the final model.
    """

    is_local = False

    def adjust_gradients(self) -> None:
        """Change the gradients of the mean loss in place, before they are clipped and applied."""
