"""Just enough of the DevTools protocol, over a pipe, to open a file and run a script in it."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Tab:
    def __init__(self, process):
        self.events = []
        self._process, self._unread, self._session = process, b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode())
        self._process.stdin.write(b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self._receive()

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=f"{{ {script} }}", returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def complaints(self):
        """Uncaught errors, and whatever the content security policy refused."""
        return [event for event in self.events if event["method"] in ("Log.entryAdded", "Runtime.exceptionThrown")]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium ended, or was stopped for taking too long."
            self._unread += chunk
        line, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(line)
        if "method" in message:
            self.events.append(message)
        return message


@contextmanager
def new_tab(executable, profile, seconds=120):
    flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    # Chromium reads the protocol from descriptor 3, and writes it to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", executable, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        deadline = threading.Timer(seconds, process.kill)
        deadline.start()
        try:
            yield Tab(process)
        finally:
            deadline.cancel()
            process.terminate()
