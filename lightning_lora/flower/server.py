"""The ``ServerApp`` of the coordinator."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

Connection = AbstractContextManager[tuple[Grid, Context]]
"""A context within which a run is open on a SuperLink."""


def make_server_app(coordinate: Callable[[Grid, Context], None]) -> ServerApp:
    """Return an app that has ``coordinate`` run all the rounds."""
    app = ServerApp()
    app.main()(coordinate)
    return app
