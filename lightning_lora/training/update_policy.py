"""How a callback changes the way in which a module makes its optimizer steps."""


class UpdatePolicy:
    """Controls a module's optimizer steps. ``RowLossModule.use_update_policy`` installs it.

    This base class is ordinary data-parallel training.

    Attributes:
        is_local: Whether the weights are a federated client's. Dropout then draws from the global random state, and
            the module neither saves nor tracks its best weights during training, because they are not the final model.
        spans_processes: Whether all processes share each update. If not, each trains weights of its own, and averages
            the loss over its own targets only.
    """

    is_local = False
    spans_processes = True

    def adjust_gradients(self) -> None:
        """Change the gradients of the mean loss in place, before they are clipped and applied."""
