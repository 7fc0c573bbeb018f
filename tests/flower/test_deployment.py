"""Real SuperLinks and SuperNodes, which these tests start themselves on loopback, with TLS."""

import json
import os
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from torch.testing import assert_close

from lightning_lora.flower.credentials import write_certificate, write_site_key
from lightning_lora.flower.processes import wait_until_listening
from lightning_lora.flower.superlink import running_superlink
from tests.helpers import federations, runs
from tests.helpers.federations import (
    FIRST_RUN,
    SITES,
    assert_no_marker,
    deploy,
    simulate,
    start_coordinator,
    start_site,
    wait_for_text,
)
from tests.helpers.marks import soak
from tests.helpers.outputs import read_csv
from tests.helpers.processes import exit_code

pytestmark = pytest.mark.usefixtures("command_line", "quick_plots")
COORDINATOR = Path("federation/coordinator")


@pytest.fixture
def started(tmp_path):
    """A list for the processes that a test starts, which are killed after it. The rows and the base are written."""
    federations.prepare(tmp_path)
    processes = []
    yield processes
    for process in processes:
        process.kill()


def assert_all_succeed(processes):
    codes = [exit_code(process, 240) for process in processes]
    assert codes == [0] * len(codes), "\n".join(path.read_text() for path in Path().glob("*.log"))


def address():
    return json.loads((COORDINATOR / "federation.json").read_text())["address"]


@pytest.mark.parametrize(
    ("options", "secure"),
    [
        ("--federated.aggregator=fedavg --federated.rounds=1", False),
        soak("--federated.aggregator=fedavg", False),
        soak("--federated.aggregator=fedhft --federated.keep_ratios=0.5", False),
        soak("--federated.aggregator=flora --data.validation=0.25", False),
        soak("--federated.aggregator=fedavg", True),
    ],
)
def test_three_supernodes_end_on_the_adapter_of_the_simulation(started, options, secure):
    deploy(*options.split(), f"--secure_aggregation={secure}")
    # A SuperNode that ran the coordinator's code would fail on this.
    app = COORDINATOR / "app/pyproject.toml"
    app.write_text(app.read_text().replace("lightning_lora.flower_app", "from_the_server"))
    (COORDINATOR / "app/from_the_server.py").write_text("raise SystemExit('The code of the server has run.')")
    started += [start_coordinator(), *map(start_site, SITES)]
    expected = runs.read_results(simulate(*options.split()))
    assert_all_succeed(started)
    assert_close(runs.read_results(FIRST_RUN), expected, atol=2e-6, rtol=0)
    assert all(Path(f"federation/sites/{site}/adapter").is_dir() for site in SITES)
    assert_no_marker([Path("coordinator.log").read_bytes()])


@pytest.mark.usefixtures("started")
def test_the_superlinks_port_serves_only_the_sites_api_and_only_over_tls():
    deploy()
    trust = ssl.create_default_context(cafile=COORDINATOR / "coordinator.crt")
    headers = {"content-type": "application/protobuf"}
    with running_superlink(COORDINATOR) as (grid, _), httpx.Client(verify=trust, headers=headers) as client:
        paths = [
            "v1/control/register-node",
            "v1/control/start-run",
            "v1/runtime/acquire-task",
            "x/v1/control/list-runs",
        ]
        assert [client.post(f"https://{address()}/{path}").status_code for path in paths] == [404] * len(paths)
        assert client.post(f"https://{address()}/v1/fleet/pull-messages").status_code == 401
        with pytest.raises(httpx.TransportError):
            client.post(f"http://{address()}/v1/fleet/pull-messages")
        assert not list(grid.get_nodes())
        (superlink,) = [child for child in psutil.Process().children() if "superlink" in " ".join(child.cmdline())]
        environment = superlink.environ()
        assert (environment["FLWR_TELEMETRY_ENABLED"], environment["FLWR_DISABLE_UPDATE_CHECK"]) == ("0", "1")
        assert not superlink.children()
    assert not superlink.is_running()


@pytest.mark.soak
def test_a_coordinator_whose_superlink_dies_stops_with_a_message(started):
    deploy()
    started.append(start_coordinator())
    wait_for_text("coordinator.log", "Waiting for")
    (superlink,) = psutil.Process(started[0].pid).children()
    superlink.kill()
    assert exit_code(started[0], 90) == 2
    assert "SuperLink has stopped" in Path("coordinator.log").read_text()


@pytest.mark.soak
def test_a_killed_site_and_then_a_killed_coordinator_lose_no_round(started):
    deploy("--federated.rounds=5", "--round_timeout=600")
    coordinator = start_coordinator()
    sites = {site: start_site(site) for site in SITES}
    started += [coordinator, *sites.values()]

    wait_for_text("coordinator.log", "Round 1 of 5")
    while not list(Path("federation/sites/rome").glob(".job.*")):
        time.sleep(0.01)
    for process in [*psutil.Process(sites["rome"].pid).children(), sites["rome"]]:
        process.kill()  # Its SuperNode gets no chance to say goodbye, as when a machine loses power.
    wait_for_text("coordinator.log", "Round 2 of 5: 2 sites")
    coordinator.kill()
    finished = read_csv(FIRST_RUN / "federated/rounds.csv")[:2]
    time.sleep(3)

    survivors = [start_coordinator(), sites["lyon"], sites["oslo"], start_site("rome")]
    started += survivors
    assert_all_succeed(survivors)
    rounds = read_csv(FIRST_RUN.with_name("version_1") / "federated/rounds.csv")
    assert rounds[:2] == finished
    assert [line["federated/sites"] for line in rounds] == ["3", "2", "3", "3", "3"]
    assert not list(Path("federation/sites/rome").glob(".job.*"))


@pytest.mark.soak
def test_a_slow_site_misses_a_round_and_takes_part_again(started):
    deploy("--federated.rounds=4", "--round_timeout=25")
    started += [start_coordinator(), *map(start_site, SITES)]
    wait_for_text("coordinator.log", "Round 1 of 4: 3 sites")
    while not list(Path("federation/sites/rome").glob(".job.*")):
        time.sleep(0.01)
    os.kill(started[-1].pid, signal.SIGSTOP)
    wait_for_text("coordinator.log", "no update from site rome, because it did not answer within 25 seconds")
    os.kill(started[-1].pid, signal.SIGCONT)
    assert_all_succeed(started)
    assert [line["federated/sites"] for line in read_csv(FIRST_RUN / "federated/rounds.csv")] == ["3", "2", "3", "3"]


@pytest.mark.soak
def test_an_unknown_key_and_an_unknown_certificate_are_refused(started, tmp_path):
    deploy("--round_timeout=600")
    Path("federation/sites/oslo/site.key").unlink()
    write_site_key(Path("federation/sites/oslo"), tmp_path, "oslo")
    write_certificate(tmp_path, "127.0.0.1")
    shutil.copy("coordinator.crt", "federation/sites/rome")
    started += [start_coordinator(), *map(start_site, SITES)]
    assert [exit_code(process, 200) for process in started[2:]] == [2, 2]
    assert "refuses the key federation/sites/oslo/site.key" in Path("oslo.log").read_text()
    assert "does not have the certificate" in Path("rome.log").read_text()
    assert Path("coordinator.log").read_text().count("has joined") == 1
    started[0].terminate()
    assert exit_code(started[0], 20) == -signal.SIGTERM


@pytest.mark.soak
def test_a_site_trains_on_two_devices_as_on_one(started):
    options = ["--federated.aggregator=fedavg", "--federated.rounds=1", "--model.lora.lora_dropout=0"]
    deploy(*options)
    two_devices = ["--trainer.devices=2", "--trainer.strategy=ddp", "--data.batch_size=2"]
    started += [start_coordinator(), start_site("lyon", *two_devices), start_site("oslo"), start_site("rome")]
    expected = runs.read_results(simulate(*options))
    assert_all_succeed(started)
    assert_close(runs.read_results(FIRST_RUN), expected, atol=2e-5, rtol=0)


@pytest.mark.soak
def test_the_app_runs_under_flowers_own_commands(started, tmp_path):
    options = ["--federated.aggregator=fedavg", "--federated.rounds=1"]
    deploy(*options)
    certificate = str(tmp_path / COORDINATOR / "coordinator.crt")
    Path("home").mkdir()
    connection = f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{address()}"\n'
    Path("home/config.toml").write_text(f'{connection}root-certificates = "{certificate}"\n')
    os.environ.update(FLWR_HOME=str(tmp_path / "home"), PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    port = address().partition(":")[2]
    tls = ["--ssl-certfile", certificate, "--ssl-ca-certfile", certificate, "--ssl-keyfile", certificate[:-3] + "key"]
    started.append(subprocess.Popen(["flower-superlink", "--port", port, "--enable-supernode-auth", *tls]))
    assert wait_until_listening(started[0], int(port))
    for site in SITES:
        subprocess.run(["flwr", "supernode", "register", COORDINATOR / f"keys/{site}.pub"], check=True)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            own_port = str(unused.getsockname()[1])
        folder = tmp_path / "federation/sites" / site
        config = f'folder="{folder}" options="{shlex.join(federations.site_options(site))}"'
        node = ["flower-supernode", "--superlink", address(), "--root-certificates", certificate, "--port", own_port]
        node += ["--auth-supernode-private-key", folder / "site.key", "--node-config", config]
        started.append(subprocess.Popen(node))
    run = ["flwr", "run", COORDINATOR / "app", "--stream", "--run-config", f'folder="{tmp_path / COORDINATOR}"']
    subprocess.run(run, check=True, timeout=400)
    assert_close(runs.read_results(FIRST_RUN), runs.read_results(simulate(*options)), atol=2e-6, rtol=0)
