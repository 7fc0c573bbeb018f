"""Running Flower's SuperNode, which connects a site to the coordinator, and answering its messages in this process.

Left to itself, a SuperNode downloads the run's code from the server and executes it, in a new process for each
message. Here the messages go to the ``ClientApp`` that is installed at the site, and the server's code is never
unpacked. This needs Flower's internal modules.
"""

import logging
import secrets
import socket
import subprocess
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from lightning_lora.compat.flower import end_supernode_process
from lightning_lora.errors import InputError, warn
from lightning_lora.flower.credentials import CERTIFICATE, LOOPBACK, SITE_KEY, require_site_credentials
from lightning_lora.flower.processes import child_process, stop_with_parent, wait_until_listening

_LOG = "supernode.log"
_ACQUIRE_TASK = "/flwr.proto.Runtime/AcquireTask"
_REFUSED, _UNREACHABLE, _UNTRUSTED, _BAD_SETTINGS = range(10, 14)  # These are exit codes of the child process.
_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_BETWEEN_CONNECTIONS = 2
_SECONDS_TO_RETRY = 30
_SECONDS_OF_REFUSALS = 90
"""The SuperLink also refuses a key whose node has crashed, until it has missed that node's heartbeat for a minute."""
_SECONDS_TO_DELIVER = 3


def serve_site(folder: Path, address: str, app: ClientApp, is_done: Callable[[], bool]) -> None:
    """Answer the coordinator's messages until ``is_done``, and connect again whenever the connection ends."""
    require_site_credentials(folder)
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    last_code = None
    first_seen = time.monotonic()
    while (code := _serve_connection(folder, address, app, is_done)) is not None:
        is_new = code != last_code
        if is_new:
            last_code = code
            first_seen = time.monotonic()
        _explain(code, folder, address, is_new, time.monotonic() - first_seen)
        time.sleep(_SECONDS_BETWEEN_CONNECTIONS)


def _explain(code: int, folder: Path, address: str, is_new: bool, seconds: float) -> None:
    """Say why a connection has ended. Raise ``InputError`` if trying again cannot help."""
    if code == _UNTRUSTED:
        raise InputError(
            f"The server at {address} does not have the certificate {folder / CERTIFICATE}, or that has expired. Get "
            "this site's folder from the coordinator that runs there."
        )
    if code == _BAD_SETTINGS:
        raise InputError(f"Flower's SuperNode cannot start. {folder / _LOG} says why.")
    if code == _REFUSED and seconds >= _SECONDS_OF_REFUSALS:
        raise InputError(
            f"The coordinator at {address} refuses the key {folder / SITE_KEY}. It does not know that key, or another "
            "machine is connected with it, or this machine's clock is wrong by more than a few seconds."
        )
    if is_new:
        cause = "refuses this site's key" if code == _REFUSED else "cannot be reached"
        warn(f"The coordinator at {address} {cause}. The site keeps trying.")


def _serve_connection(folder: Path, address: str, app: ClientApp, is_done: Callable[[], bool]) -> int | None:
    """Run one SuperNode. Return its exit code if it ends by itself, and ``None`` once the site is done."""
    with socket.create_server((LOOPBACK, 0)) as unused:
        port = unused.getsockname()[1]
    secret = secrets.token_hex().encode()  # Without it, any user of this machine could take the site's messages.
    with NamedTemporaryFile(buffering=0) as secret_file:
        secret_file.write(secret)
        arguments = [
            *("--superlink", address, "--root-certificates", folder / CERTIFICATE),
            *("--auth-supernode-private-key", folder / SITE_KEY),
            *("--max-wait-time", _SECONDS_TO_RETRY),
            *("--host", LOOPBACK, "--port", port),
            *("--isolation", "process", "--superexec-auth-secret-file", secret_file.name),
        ]
        with child_process(__name__, arguments, folder / _LOG, {}) as process:
            if wait_until_listening(process, port):
                _answer_messages(process, f"{LOOPBACK}:{port}", secret, app, is_done)
            if not is_done():
                return process.wait()
            time.sleep(_SECONDS_TO_DELIVER)  # The SuperNode has yet to pass the last reply on.
            return None


def _answer_messages(
    process: subprocess.Popen[bytes], address: str, secret: bytes, app: ClientApp, is_done: Callable[[], bool]
) -> None:
    authentication = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=[_ACQUIRE_TASK])
    with RuntimeHttpClient.from_server_address(address, True, None, [authentication]) as runtime:
        while process.poll() is None and not is_done():
            # The SuperNode may end at any moment, as it does when the coordinator restarts.
            with suppress(httpx.HTTPError):
                task = runtime.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
                if task.token:
                    _answer(address, task.token, app)
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _answer(address: str, token: str, app: ClientApp) -> None:
    with RuntimeHttpClient.from_server_address(address, True, None, [RuntimeTokenHttpInterceptor(token)]) as runtime:
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(runtime))
        heartbeat.start()
        try:
            message, context, _run, _code_of_server = pull_task_input(runtime)
            push_message(runtime, app(message, context), context)
            push_task_output(runtime, context, SubStatus.COMPLETED, "")
        finally:
            if heartbeat.is_running:
                heartbeat.stop()


def _exit_code(error: BaseException | None) -> int:
    """Return the exit code for the error with which ``flower-supernode`` could not start or connect."""
    while error is not None:
        if isinstance(error, httpx.HTTPStatusError):
            return _REFUSED if error.response.is_client_error else _UNREACHABLE
        if isinstance(error, httpx.TransportError):
            return _UNTRUSTED if "CERTIFICATE_VERIFY_FAILED" in str(error) else _UNREACHABLE
        error = error.__context__
    return _BAD_SETTINGS


def _connect() -> None:
    """Be ``flower-supernode``, with its arguments, but end the process when the connection does."""
    from flwr.supernode.cli.flower_supernode import flower_supernode

    stop_with_parent()
    code = _UNREACHABLE
    try:
        flower_supernode()
    except SystemExit as error:
        if error.code:
            code = _exit_code(error)
    except Exception:
        traceback.print_exc()
        code = _BAD_SETTINGS
    finally:
        end_supernode_process(code)


if __name__ == "__main__":
    _connect()
