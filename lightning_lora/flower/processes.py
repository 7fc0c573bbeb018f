"""Running Flower's SuperLink or SuperNode as a child process, which does not outlive its parent."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.supercore.app_utils import start_parent_process_monitor

from lightning_lora.flower.credentials import LOOPBACK

_PARENT = "LIGHTNING_LORA_PARENT"
_SECONDS_TO_STOP = 5
_SECONDS_BETWEEN_POLLS = 0.1


@contextmanager
def child_process(
    module: str, arguments: Sequence[object], log: Path, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a module until the block ends, and append its output to ``log``."""
    # The parent talks to the child on the loopback address, which must not go through a proxy.
    os.environ["no_proxy"] = ",".join({os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")), LOOPBACK} - {""})
    with TemporaryDirectory() as home, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment, "FLWR_HOME": home, _PARENT: str(os.getpid())},
            start_new_session=True,  # Ctrl-C then reaches only the parent, which stops the child when it is ready.
        )
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def stop_with_parent() -> None:
    """Have this child process interrupt itself when its parent is gone, even if that was killed."""
    start_parent_process_monitor(int(os.environ[_PARENT]))


def wait_until_listening(process: subprocess.Popen[bytes], port: int) -> bool:
    """Wait until a child accepts connections on a loopback port. Return false if it ends before that."""
    while process.poll() is None:
        with suppress(OSError):
            socket.create_connection((LOOPBACK, port)).close()
            return True
        time.sleep(_SECONDS_BETWEEN_POLLS)
    return False
