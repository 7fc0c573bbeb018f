"""Whole federations, with Flower's apps but without its transport."""

import copy
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lightning_lora.cli.commands.join import open_site
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.flower.records import payload_bytes, payload_record
from lightning_lora.sites import roster
from lightning_lora.sites.payloads import Payload
from tests.helpers import chat_templates, federations, runs, tiny
from tests.helpers.federations import FIRST_RUN, MARKER, SITES, LocalGrid, assert_no_marker, deploy, simulate
from tests.helpers.marks import soak
from tests.helpers.outputs import read_csv
from tests.helpers.privacy import history_of, opacus_epsilon

pytestmark = pytest.mark.usefixtures("command_line", "quick_plots", "_rows_and_base")


@pytest.fixture
def _rows_and_base(tmp_path):
    federations.prepare(tmp_path)


def assert_same_adapter(found, expected, tolerance=1e-6):
    assert_close(runs.read_results(Path(found)), runs.read_results(expected), atol=tolerance, rtol=0)


def is_training(message):
    return message.metadata.message_type == "train"


def changed(reply, change):
    """Return a reply whose payload has gone through ``change``, which may also return bytes."""
    result = change(Payload.decode(payload_bytes(reply)))
    reply.content = payload_record(result if isinstance(result, bytes) else result.encode())
    return reply


@pytest.mark.parametrize(
    "options",
    [
        "--data.validation=0.25 --federated.client_ranks=[8,4] --trainer.accumulate_grad_batches=2",
        soak("--federated.aggregator=fedhft --federated.keep_ratios=[0.5,1,0.25] --federated.local_epochs=2"),
        soak("--federated.aggregator=flora --data.validation=0.25 --federated.round_decay=0.5"),
        soak("--federated.aggregator=fedprox --federated.mu=1 --federated.sample_rate=0.7"),
        *(soak(f"--federated.aggregator={name}") for name in ("ffa", "fedex", "flexlora", "hetlora", "fedadam")),
    ],
)
def test_sites_end_on_the_adapter_and_the_metrics_of_the_simulation(options):
    simulated = simulate(*options.split())
    deploy(*options.split())
    grid = LocalGrid()
    grid.coordinate()
    assert_same_adapter(FIRST_RUN, simulated)
    for found, expected in zip(
        *(read_csv(run / "federated/rounds.csv") for run in (FIRST_RUN, simulated)), strict=True
    ):
        metrics = {name: float(value) for name, value in expected.items() if "bytes" not in name}
        assert {name: float(found[name]) for name in metrics} == pytest.approx(metrics, abs=1e-5)
    assert_no_marker(grid.reply_bytes())

    runs.command("export", f"--ckpt_path={FIRST_RUN}/federated/round.ckpt", "--client=oslo", "--output=oslo/adapter")
    assert_same_adapter("federation/sites/oslo", Path("oslo"))
    assert all(site.has_finished for site in grid.sites.values())


@pytest.mark.parametrize(
    "options",
    [
        "--federated.aggregator=fedavg",
        soak("--federated.aggregator=ffa --federated.weighting=equal"),
        soak("--federated.max_clusters=1 --federated.drift_correction=false --data.validation=0.25"),
    ],
)
def test_secure_aggregation_gives_the_same_adapter_and_shows_no_update(options):
    simulated = simulate(*options.split())
    deploy(*options.split(), "--secure_aggregation")
    grid = LocalGrid()
    grid.coordinate()
    assert_same_adapter(FIRST_RUN, simulated, tolerance=2e-6)
    masked = [content for _, content in grid.replies if "masked_params" in content.get("secaggplus_configs", {})]
    assert len(masked) == 2 * len(SITES)
    assert not any(len(record) for content in masked for record in content.array_records.values())
    for content in masked:  # A quantised update is below 2**29, and a masked one is spread evenly up to 2**32.
        vector = np.load(io.BytesIO(content["secaggplus_configs"]["masked_params"][1]))
        assert (vector.mean() / 2**32, vector.std() / 2**32) == pytest.approx((0.5, 12**-0.5), abs=0.08)


@pytest.mark.parametrize("weaker", [{"secure_aggregation": False}, {"min_sites": 2}], ids=str)
def test_a_site_holds_the_coordinator_to_its_own_rules_of_secure_aggregation(weaker, capsys):
    deploy("--federated.aggregator=fedavg", "--secure_aggregation", "--min_sites=3")
    rules = Path("federation/coordinator/federation.json")
    rules.write_text(json.dumps(json.loads(rules.read_text()) | weaker))
    with pytest.raises(InputError, match="has 0 after 3 attempts"), pytest.warns(InputWarning, match="met an error"):
        LocalGrid().coordinate()
    assert "not hidden among those of 3 sites" in capsys.readouterr().err
    assert not list(Path("federation/sites").glob("*/last_update.safetensors"))


@pytest.mark.soak
@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_secure_aggregation_goes_on_when_a_site_dies_in_any_stage(stage):
    deploy("--federated.aggregator=fedavg", "--federated.rounds=1", "--secure_aggregation")
    grid = LocalGrid()

    def die(site, message, answer):
        if site == "rome" and is_training(message) and message.content["secaggplus_configs"]["stage"] == stage:
            return grid.connected.discard(site)
        return answer()

    grid.intercept = die
    with pytest.warns(InputWarning, match="rome"):
        grid.coordinate()
    if stage != "unmask":  # By then its update is in the sum.
        Path("rows/rome.jsonl").unlink()
    assert_same_adapter(FIRST_RUN, simulate("--federated.aggregator=fedavg", "--federated.rounds=1"))


def test_bad_replies_are_rejected_by_name_and_a_late_site_joins(capsys):
    faults = {
        "it cannot be read": lambda _: b"not a payload",
        "its reply has 2.0 MB, and may have 1.1 MB": lambda _: bytes(2_000_000),
        "is not finite": lambda sent: Payload(sent.values, {k: v / 0 for k, v in sent.arrays.items()}),
        "its rows is not a whole number": lambda sent: Payload({**sent.values, "rows": -5}, sent.arrays),
        "its metrics are not those": lambda sent: Payload(sent.values, {**sent.arrays, "local/x": torch.ones(1)}),
    }
    deploy(
        "--federated.aggregator=fedavg", f"--federated.rounds={len(faults) + 1}", "--min_sites=1", "--round_timeout=1"
    )
    grid = LocalGrid()
    grid.connected = {"lyon"}
    upcoming = iter(faults.values())
    honest = {}

    def corrupt(site, message, answer):
        if not is_training(message):
            return answer()
        grid.connected |= {"oslo"}
        if site not in honest:
            honest[site] = answer()
        reply = copy.deepcopy(honest[site])
        return changed(reply, next(upcoming)) if site == "oslo" else reply

    grid.intercept = corrupt
    with pytest.warns(InputWarning, match="site oslo|Site rome did not get"):
        grid.coordinate()
    lines = read_csv(FIRST_RUN / "federated/clients.csv")
    reasons = [line["rejected"] for line in lines if line["client"] == "oslo"]
    assert all(words in reason for words, reason in zip(faults, reasons, strict=True))
    sent = Payload.decode(payload_bytes(honest["lyon"])).group("upload")
    saved = torch.load(FIRST_RUN / "federated/round.ckpt")["callbacks"]["FederatedRounds"]["server"]["arrays"]
    assert_close(saved, sent)


def test_sites_that_differ_are_refused_by_name_before_training():
    tiny.save_model(Path("other"), num_hidden_layers=1)
    weights = load_file("other/model.safetensors")
    save_file({name: 1.1 * value for name, value in weights.items()}, "other/model.safetensors")
    deploy("--round_timeout=0.1")
    grid = LocalGrid({"oslo": ["--model.model_name_or_path=other"], "rome": ["--data.template=Q: {prompt} A: "]})
    with pytest.raises(InputError, match="needs 1 more site"), pytest.warns(InputWarning) as warnings:
        grid.coordinate()
    assert [str(warning.message) for warning in warnings if warning.category is InputWarning] == [
        "Site oslo is refused, because it differs from the coordinator in its base model.",
        "Site rome is refused, because it differs from the coordinator in its template.",
    ]
    assert "differs from it in its template" in str(grid.sites["rome"].refusal)
    assert len(grid.replies) == len(SITES)


@pytest.mark.soak
def test_a_classifier_keeps_its_classes_at_a_site_that_lacks_one():
    shutil.rmtree("base")
    tiny.save_model(Path("base"), "bert")
    for index, site in enumerate(SITES):
        rows = [{"text": row["prompt"], "label": row["kind"]} for row in tiny.records(20, seed=index)]
        tiny.write_jsonl(Path(f"rows/{site}.jsonl"), [row for row in rows if row["label"] != "abc"[index]])
    options = ["--config=classify", "--data.validation=0.25"]
    simulated = simulate(*options)
    deploy(*options)
    LocalGrid().coordinate()
    assert_same_adapter(FIRST_RUN, simulated)
    found, expected = (read_csv(run / "federated/rounds.csv")[-1] for run in (FIRST_RUN, simulated))
    assert found["personalised/accuracy"] == expected["personalised/accuracy"]

    shutil.rmtree(FIRST_RUN.parent)
    with pytest.warns(InputWarning, match="rome") as warnings:
        LocalGrid({"rome": ["--model.labels=[b,a,c]"]}).coordinate()
    assert "Site rome is refused, because it differs from the coordinator in its classes." in str(warnings[0].message)


def test_a_restart_loses_no_round_and_a_private_site_spends_its_budget_once(capsys):
    deploy("--config=private", "--data.batch_size=4", "--min_sites=3")
    grid = LocalGrid()
    grid.intercept = federations.stopping_after("oslo", round_=1)
    with pytest.raises(ConnectionError):
        grid.coordinate()
    grid.intercept = lambda site, message, answer: answer()
    grid.coordinate()
    assert capsys.readouterr().out.count("gets the same update") == 2
    rounds = read_csv(FIRST_RUN.with_name("version_1") / "federated/rounds.csv")
    assert rounds[:1] == read_csv(FIRST_RUN / "federated/rounds.csv")
    assert float(rounds[0]["privacy/epsilon"]) < 2.99 <= float(rounds[1]["privacy/epsilon"]) <= 3
    for site, updates in zip(SITES, (2, 3, 4), strict=True):
        ledger = json.loads(Path(f"federation/sites/{site}/privacy.json").read_text())["ledgers"][site]
        assert [entry[1:] for entry in history_of(ledger)] == [(1 / updates, 2 * updates)]
        assert opacus_epsilon(history_of(ledger)) <= 3

    with pytest.raises(InputError, match="would now send updates without noise"):
        open_site(Path("federation/sites/oslo"), federations.site_options("oslo", "--privacy=null"))

    # A coordinator that starts all over gets nothing more out of the sites.
    shutil.rmtree(FIRST_RUN.parent)
    with pytest.raises(InputError, match="has 0 after 3 attempts"), pytest.warns(InputWarning, match="met an error"):
        grid.coordinate()
    assert "is spent already" in capsys.readouterr().err


def test_a_coordinator_that_died_after_its_last_round_still_saves_and_sends_the_model():
    deploy("--federated.aggregator=flora", "--federated.rounds=1")
    grid = LocalGrid()
    grid.coordinate()
    site = Path("federation/sites/oslo")
    expected = [runs.read_results(folder) for folder in (FIRST_RUN, site)]
    for folder in (FIRST_RUN, site):
        shutil.rmtree(folder / "adapter")
    grid.coordinate()
    assert_close([runs.read_results(folder) for folder in (FIRST_RUN.with_name("version_1"), site)], expected)
    assert read_csv(FIRST_RUN.with_name("version_1") / "federated/rounds.csv") == read_csv(
        FIRST_RUN / "federated/rounds.csv"
    )


@pytest.mark.soak
def test_no_epsilon_is_claimed_once_any_update_was_not_private():
    deploy("--min_sites=2")
    grid = LocalGrid({"lyon": ["--config=private"], "oslo": ["--config=private"]})

    def leave_after_training(site, message, answer):
        if site == "rome" and is_training(message):
            grid.connected.discard(site)
        return answer()

    grid.intercept = leave_after_training
    with pytest.warns(InputWarning, match="rome did not get"):
        grid.coordinate()
    rounds = read_csv(FIRST_RUN / "federated/rounds.csv")
    assert [(line["federated/sites"], line.get("privacy/epsilon")) for line in rounds] == [("3", None), ("2", None)]
    manifest = json.loads(Path("federation/sites/lyon/adapter/lightning_lora.json").read_text())
    assert not {"privacy", "data_fingerprint"} & manifest.keys()
    with pytest.raises(InputError, match="no budget would cover its rows"):
        open_site(Path("federation/sites/rome"), federations.site_options("rome", "--config=private"))


@pytest.mark.soak
def test_a_site_recovers_from_a_failed_enrolment_a_damaged_update_and_a_high_learning_rate(monkeypatch):
    monkeypatch.setattr(roster, "_SECONDS_BETWEEN_ENROLMENTS", 0)
    deploy("--federated.aggregator=fedavg", "--federated.rounds=1", "--secure_aggregation", "--min_sites=3")
    with pytest.raises(InputError, match="after 3 attempts"), pytest.warns(InputWarning, match="rome"):
        LocalGrid({"rome": ["--model.learning_rate=20"]}).coordinate()
    Path("federation/sites/lyon/last_update.safetensors").write_text("damaged")
    grid = LocalGrid()
    grid.intercept = lambda site, message, answer: answer() if grid.replies else changed(answer(), lambda _: b"")
    with pytest.warns(InputWarning, match="lyon is refused"):
        grid.coordinate()
    assert all(site.has_finished for site in grid.sites.values())


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")
def test_a_sites_own_conversations_do_not_change_the_agreed_chat_settings():
    shutil.rmtree("base")
    tiny.save_model(Path("base"), words=chat_templates.tokenizer("prompt closes reasoning by default"))
    deploy("--federated.rounds=1", "--min_sites=3", "--round_timeout=1")
    turns = [{"role": "user", "content": "k?"}, {"role": "assistant", "content": "<think>\nhm\n</think>\n\nb"}]
    tiny.write_jsonl(Path("rows/rome.jsonl"), [{"messages": 2 * turns}])
    grid = LocalGrid()
    grid.coordinate()
    assert all(site.has_finished for site in grid.sites.values())


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("sites/lyon/site.key", "site.key is damaged"),
        soak("sites/lyon/coordinator.crt", "coordinator.crt is damaged"),
        soak("sites/lyon/federation.json", "federation.json is damaged"),
        soak("coordinator/keys/oslo.pub", "oslo.pub is not an ECDSA public key"),
        soak("coordinator/app/pyproject.toml", "app is damaged"),
        soak("coordinator/coordinator.key", "SuperLink has stopped"),
        soak("coordinator/lightning_logs/version_0/federated/round.ckpt", "is damaged"),
    ],
)
def test_a_damaged_file_ends_the_command_with_its_name(file, message, capsys):
    deploy()
    path = Path("federation", file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("junk")
    site = ["join", "federation/sites/lyon", *federations.site_options("lyon")]
    with pytest.raises(SystemExit):
        runs.command(*(site if file.startswith("sites") else ["coordinate", "federation/coordinator"]))
    assert message in capsys.readouterr().err


def test_the_text_of_a_sites_error_stays_at_the_site(capsys):
    deploy("--federated.rounds=1")
    grid = LocalGrid()
    Path("rows/rome.jsonl").write_text(json.dumps({MARKER: "a", f"{MARKER} too": "b"}))
    with pytest.warns(InputWarning, match="rome") as warnings:
        grid.coordinate()
    assert MARKER in capsys.readouterr().err
    assert_no_marker([*(str(each.message).encode() for each in warnings), *grid.reply_bytes()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--secure_aggregation", "The aggregator clustered needs each site's own update"),
        soak("--secure_aggregation --federated.aggregator=fedhft", "The aggregator fedhft needs"),
        soak("--secure_aggregation --federated.aggregator=fedavg --min_sites=1", "give a number from 2 to 3"),
        ("--sites=[a,../b]", "A site's name is '../b'"),
        soak("--sites=[a,A]", "each once"),
        soak("--address=nowhere", "--address is 'nowhere'"),
        soak("--federated.sample_rate=0.4 --min_sites=2", "draws 1 of the sites"),
        ("--config=influence", "influence is set"),
        soak("--trainer.callbacks=EarlyStopping --trainer.callbacks.monitor=val/loss", "Monitor global/loss"),
        soak("--config=private --data.validation=0.2", "private rows would be measured"),
    ],
)
def test_deploy_refuses_what_sites_cannot_do(options, message, capsys):
    with pytest.raises(SystemExit):
        deploy(*options.split())
    assert message in capsys.readouterr().err
    assert not Path("federation").exists()


def test_each_folder_has_only_its_own_secrets_and_no_rows(capsys):
    deploy()
    keys = {path.relative_to("federation").as_posix(): path for path in Path("federation").rglob("*.key")}
    assert keys.keys() == {"coordinator/coordinator.key", *(f"sites/{site}/site.key" for site in SITES)}
    assert {path.stat().st_mode & 0o777 for path in keys.values()} == {0o600}
    assert len({path.read_bytes() for path in keys.values()}) == len(keys)
    texts = [path.read_text() for path in Path("federation").rglob("*") if path.is_file()]
    assert not any(MARKER in text or "rows/" in text for text in texts)
    runs.command("preview", "--config=federation/sites/oslo/config.yaml", "--data.train=rows/oslo.jsonl")
    assert "[[cccc</s>]]" in capsys.readouterr().out


def test_sites_measure_pairs_against_the_adapter_that_they_start_from():
    for index, site in enumerate(SITES):
        tiny.write_jsonl(Path(f"rows/{site}.jsonl"), tiny.pairs(8, seed=index))
    tiny.built_module("base").export("start")
    options = ["--config=preference", "--model.adapter=start", "--model.learning_rate=0.02", "--data.validation=0.25"]
    simulated = simulate(*options)
    deploy(*options)
    LocalGrid().coordinate()
    assert_close(*(load_file(run / "adapter/adapter_model.safetensors") for run in (FIRST_RUN, simulated)))
    found, expected = (read_csv(run / "federated/rounds.csv")[-1]["global/loss"] for run in (FIRST_RUN, simulated))
    assert float(found) == pytest.approx(float(expected), abs=1e-5)
