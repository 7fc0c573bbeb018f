"""Running Flower's SuperLink, the server that the sites connect to, and taking the ``ServerApp``'s place behind it.

The SuperLink serves three APIs on one port, and authenticates only the sites' one. Anyone who could reach that port
could register a key of their own, and start a run with code of their own. Here the other two APIs answer only under
a secret path, and no process waits to execute a run's code. This needs Flower's internal modules.
"""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib import import_module
from pathlib import Path

import httpx
import uvicorn
from flwr.app import Context
from flwr.cli.build import build_fab_from_disk
from flwr.common.serde import context_from_proto, fab_to_proto, run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullTaskInputRequest
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from lightning_lora.compat.flower import limit_retries, parse_superlink_arguments, runtime_client
from lightning_lora.core.manifest import reporting_damage
from lightning_lora.errors import InputError
from lightning_lora.flower.credentials import CERTIFICATE, COORDINATOR_KEY, LOOPBACK, read_public_keys
from lightning_lora.flower.processes import child_process, stop_with_parent, wait_until_listening
from lightning_lora.sites.federation import Federation

APP_FOLDER = "app"
_LOG = "superlink.log"
_SECRET = "LIGHTNING_LORA_SUPERLINK_SECRET"
_SITES_API = "/v1/fleet/"
_SECONDS_TO_RETRY = 30


class SitesOnly:
    """ASGI middleware that lets a request reach only the sites' API, unless its path starts with ``/<secret>``."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app = app
        self._secret = secret.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not scope["path"].startswith(_SITES_API):
            first_part, _, rest = scope["path"].removeprefix("/").partition("/")
            if secrets.compare_digest(first_part.encode(), self._secret):
                scope = {**scope, "path": f"/{rest}", "raw_path": f"/{rest}".encode()}
            else:
                app = Response(status_code=404)
        await app(scope, receive, send)


@contextmanager
def running_superlink(folder: Path) -> Iterator[tuple[Grid, Context]]:
    """Start a SuperLink with TLS and node authentication, and yield what a ``ServerApp`` of the folder would get.

    The SuperLink keeps nothing on disk. After a restart, the sites connect anew.
    """
    federation = Federation.read(folder, is_site=False)
    keys = read_public_keys(folder, federation.sites)
    with reporting_damage(folder / APP_FOLDER, "Copy it again from the folder that lightning-lora deploy wrote."):
        bundle = build_fab_from_disk(folder / APP_FOLDER)
    certificate = (folder / CERTIFICATE).read_bytes()
    host = LOOPBACK if federation.host in (LOOPBACK, "localhost") else "0.0.0.0"
    _require_free_port(host, federation.port)
    arguments = [
        *("--host", host, "--port", federation.port),
        *("--ssl-certfile", folder / CERTIFICATE, "--ssl-ca-certfile", folder / CERTIFICATE),
        *("--ssl-keyfile", folder / COORDINATOR_KEY),
        "--enable-supernode-auth",
        "--disable-runtime-dependency-installation",
        *("--isolation", "process"),
    ]
    secret = secrets.token_hex()
    address = f"{LOOPBACK}:{federation.port}/{secret}"
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    stopped = InputError(f"Flower's SuperLink has stopped. {folder / _LOG} says why.")
    with child_process(__name__, arguments, folder / _LOG, {_SECRET: secret}) as process:
        if not wait_until_listening(process, federation.port):
            raise stopped
        try:
            token = _start_run(address, certificate, keys, bundle)
            with _grid_of_task(address, certificate, token) as grid_and_context:
                yield grid_and_context
        except httpx.HTTPError:
            raise stopped from None  # The error's text has the secret.


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise InputError(
            f"The coordinator cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop the program that "
            "uses it, or change the address in every copy of federation.json."
        ) from error


def _start_run(address: str, certificate: bytes, keys: dict[bytes, str], bundle: bytes) -> str:
    """Register the sites' keys, start a run of the app's ``bundle``, and return the token of the run's server task."""
    with ControlHttpClient.from_server_address(address, False, certificate, []) as control:
        for key, site in keys.items():
            control.RegisterNode(RegisterNodeRequest(public_key=key, name=site))
        control.StartRun(StartRunRequest(fab=fab_to_proto(Fab(sha256(bundle).hexdigest(), bundle, {}))))
    with RuntimeHttpClient.from_server_address(address, False, certificate, []) as runtime:
        return runtime.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token


@contextmanager
def _grid_of_task(address: str, certificate: bytes, token: str) -> Iterator[tuple[Grid, Context]]:
    grid = HttpGrid(address, root_certificates=certificate, token=token)
    limit_retries(grid, _SECONDS_TO_RETRY)
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(runtime_client(grid)))
    heartbeat.start()
    try:
        task = runtime_client(grid).PullTaskInput(PullTaskInputRequest())
        TaskIdentity.task_id = task.task_id
        TaskIdentity.run_id = task.run.run_id
        TaskIdentity.node_id = task.context.node_id
        grid.set_run(run_from_proto(task.run))
        yield grid, context_from_proto(task.context)
    finally:
        limit_retries(grid, 0)
        if heartbeat.is_running:
            heartbeat.stop()
        grid.close()


def _serve() -> None:
    """Be ``flower-superlink``, with its arguments, behind :class:`SitesOnly`."""
    from flwr.superlink.main import create_app

    stop_with_parent()
    command = import_module("flwr.superlink.cli.flower_superlink")  # Its package has a function of the same name.
    config = parse_superlink_arguments(command)
    uvicorn.run(
        SitesOnly(create_app(config, command.SuperLinkLifespan), os.environ[_SECRET]),
        host=config.host,
        port=config.port,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        access_log=False,  # It would show the secret.
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    _serve()
