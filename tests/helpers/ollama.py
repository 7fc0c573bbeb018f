"""A real Ollama on loopback, with its cloud features off. conda-forge's package `ollama` has the program."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen


class Ollama:
    """A running server."""

    def __init__(self, environment):
        self.environment = environment
        self.address = f"http://{environment['OLLAMA_HOST']}"

    def create(self, name, folder):
        command = ["ollama", "create", name, "--file", f"{folder}/Modelfile"]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def chat(self, name, messages, max_new_tokens):
        """Return the answer and the number of tokens in the prompt, under the Modelfile's own settings."""
        options = {"num_predict": max_new_tokens, "num_thread": 1}
        request = {"model": name, "messages": messages, "stream": False, "options": options}
        with urlopen(f"{self.address}/api/chat", json.dumps(request).encode()) as response:
            reply = json.load(response)
        return reply["message"]["content"], reply["prompt_eval_count"]


@contextmanager
def running_ollama(folder):
    """Yield an `Ollama` that keeps its models and keys in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
    settings = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": host}
    ollama = Ollama(os.environ | settings | {"OLLAMA_NO_CLOUD": "1"})
    log = (folder / "log").open("w")
    with log, subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log) as server:
        try:
            for _ in range(300):
                with suppress(OSError), urlopen(ollama.address):
                    break
                time.sleep(0.1)
            yield ollama
        finally:
            server.terminate()
