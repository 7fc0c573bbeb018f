"""The ``ServerApp`` of the coordinator."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp


def make_server_app(coordinate: Callable[[Grid, Context], None]) -> ServerApp:
    """Return an app that has ``coordinate`` run all the rounds."""
    app = ServerApp()
    app.main()(coordinate)
    return app
