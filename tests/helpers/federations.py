"""Tiny federations, whose sites answer either in this process or through real Flower processes on loopback."""

import contextlib
import copy
import os
import socket
import time
from pathlib import Path

import lightning_lora.flower  # noqa: F401 (this turns the telemetry off, so it has to come before Flower)

# isort: split
from flwr.app import Context, RecordDict
from flwr.common.serde import recorddict_to_proto
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.task_identity import TaskIdentity

from lightning_lora.cli.commands.coordinate import coordinate
from lightning_lora.cli.commands.join import open_site
from lightning_lora.flower.client import make_client_app
from lightning_lora.flower.credentials import read_public_key
from lightning_lora.flower.records import payload_bytes
from lightning_lora.sites.payloads import Payload
from tests.helpers import runs, tiny
from tests.helpers.processes import start_process

SITES = ("lyon", "oslo", "rome")
MARKER = "marker-73915"
FIRST_RUN = Path("federation/coordinator/lightning_logs/version_0")
_OPTIONS = (
    "--config=finetune --config=federated --model.model_name_or_path=base --model.lora.lora_dropout=0.1 "
    "--data.train=rows/*.jsonl --data.batch_size=4 --federated.partition=files --federated.rounds=2"
)
_QUIET = ("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false")


def prepare(folder):
    """Write a base model, and each site's rows. One of those rows holds ``MARKER``."""
    tiny.save_model(folder / "base", num_hidden_layers=1)
    (folder / "rows").mkdir()
    for index, site in enumerate(SITES):
        rows = [*tiny.records(6 + 4 * index, seed=index), {"prompt": MARKER, "response": MARKER, "kind": "a"}]
        tiny.write_jsonl(folder / "rows" / f"{site}.jsonl", rows)


def simulate(*options):
    """Run the simulation in the working folder, and return its run's folder."""
    runs.command("fit", *_OPTIONS.split(), *_QUIET, *options)
    return runs.FIRST_RUN


def deploy(*options):
    """Write ``federation/`` in the working folder, with an address on loopback that is free."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    runs.command("deploy", *_OPTIONS.split(), "--output=federation", f"--address={address}", *options)


def site_options(site, *options):
    """Return what a site gives ``join`` after its folder."""
    return [f"--data.train=rows/{site}.jsonl", *_QUIET, *options]


def assert_no_marker(messages=()):
    """Assert that the sites' marker is in none of these bytes, and in no file of the coordinator."""
    files = [path.read_bytes() for path in Path("federation/coordinator").rglob("*") if path.is_file()]
    assert not any(MARKER.encode() in content for content in [*files, *messages])


class LocalGrid:
    """Stands in for Flower's ``Grid``, and has each site's ``ClientApp`` answer at once.

    Args:
        own_options: Further options of some sites, by name.

    Attributes:
        connected: The sites that are connected.
        intercept: A function of a site's name, a message, and a function that returns the site's reply. It returns the
            reply that arrives, or ``None`` if none does.
        replies: The site and the content of every reply.
    """

    def __init__(self, own_options=None):
        self.connected = set(SITES)
        self.intercept = lambda site, message, answer: answer()
        self.replies = []
        self.sites = {
            site: open_site(Path("federation/sites", site), site_options(site, *(own_options or {}).get(site, ())))
            for site in SITES
        }
        self._contexts = {site: Context(1, 2 + index, {}, RecordDict(), {}) for index, site in enumerate(SITES)}
        self._waiting = {}

    def coordinate(self, *options):
        """Run the coordinator against these sites."""
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        connection = contextlib.nullcontext((self, Context(1, 1, {}, RecordDict(), {})))
        coordinate(Path("federation/coordinator"), ["--trainer.accelerator=cpu", *options], connection)

    def reply_bytes(self):
        """Return all that the sites have sent, as Flower would serialise it."""
        return [recorddict_to_proto(content).SerializeToString() for _, content in self.replies]

    def get_nodes(self):
        folder = Path("federation/coordinator")
        ids = {site: self._contexts[site].node_id for site in self.connected}
        return [NodeInfo(node_id=node, public_key=read_public_key(folder, site)) for site, node in ids.items()]

    def push_messages(self, messages):
        (message,) = messages
        site = SITES[message.metadata.dst_node_id - 2]
        message_id = f"{site} {time.monotonic_ns()}"
        # The copy stands for the journey, since Flower's client changes the message that it gets.
        message = copy.deepcopy(message)
        app = make_client_app(lambda _: self.sites[site])
        self._waiting[message_id] = self.intercept(site, message, lambda: app(message, self._contexts[site]))
        if self._waiting[message_id] is not None:
            self.replies.append((site, self._waiting[message_id].content))
        return [message_id]

    def pull_messages(self, message_ids):
        return [self._waiting[each] for each in message_ids if self._waiting[each] is not None]


def stopping_after(last_site, round_):
    """Return an ``intercept`` that raises ``ConnectionError`` once a site has trained a round, counted from 0."""

    def intercept(site, message, answer):
        reply = answer()
        if site == last_site and Payload.decode(payload_bytes(message)).values.get("round") == round_:
            raise ConnectionError
        return reply

    return intercept


def start_command(log, *arguments):
    """Start ``lightning-lora`` in a new process in the working folder, with its output in the file ``log``."""
    return start_process(_run_command, Path.cwd(), log, dict(os.environ), arguments)


def start_site(site, *options):
    """Start a site's ``join``, which writes to ``<site>.log``."""
    return start_command(f"{site}.log", "join", f"federation/sites/{site}", *site_options(site, *options))


def start_coordinator():
    """Start ``coordinate``, which writes to ``coordinator.log``."""
    return start_command("coordinator.log", "coordinate", "federation/coordinator", "--trainer.accelerator=cpu")


def wait_for_text(log, text, seconds=120):
    """Wait until a log has this text."""
    deadline = time.monotonic() + seconds
    while not (Path(log).exists() and text in Path(log).read_text()):
        assert time.monotonic() < deadline, f"{log} lacks {text!r}:\n{Path(log).read_text()}"
        time.sleep(0.05)


def _run_command(folder, log, environment, arguments):
    os.chdir(folder)
    os.environ.update(environment)
    with Path(log).open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    runs.command(*arguments)
