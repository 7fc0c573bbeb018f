"""Whole runs, against a plain PyTorch loop."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.callbacks import DataAudit, FederatedRounds, InfluenceScoring, LossTrajectories
from lightning_lora.cli import main
from lightning_lora.datamodules import PromptDataModule, RowDataModule
from lightning_lora.datamodules.batching.plans import training_plan
from lightning_lora.datamodules.client_files import assign_client_files
from lightning_lora.datamodules.io import formats
from lightning_lora.errors import InputError, InputWarning
from lightning_lora.federated import Aggregator, FedAvg
from lightning_lora.federated.partition import sample_participants
from lightning_lora.federated.registry import AGGREGATORS
from tests.helpers import tiny
from tests.helpers.external import PeftClassifier, loss_fn
from tests.helpers.marks import soak_except
from tests.helpers.outputs import read_adapter, read_csv, read_metrics, read_scores
from tests.helpers.processes import cpu_options, on_two_ranks
from tests.helpers.reference import assert_near

SITES = ["a"] * 9 + ["b"] * 2 + ["c"] * 5
RECORDS = [record | {"site": site} for record, site in zip(tiny.records(16), SITES, strict=True)]


def whole_runs(folder, base, sites, devices):
    """Of three clients, two take part in each round, and with two processes one is often idle."""
    local = {"sample_rate": 0.7, "local_epochs": 2, "local_schedule": "linear", "round_decay": 0.9}
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    for name, data in (
        ("column", PromptDataModule(RECORDS, group_column="site", batch_size=2, seed=0)),
        ("files", PromptDataModule(sites[::-1], batch_size=2, seed=0)),
    ):
        rounds = FederatedRounds("fedprox", rounds=3, mu=3, partition=name, **local)
        module = tiny.module(base, {"lora_dropout": 0.2}, learning_rate=0.02)
        tiny.trainer(folder / name, callbacks=[rounds], **cpu_options(devices), **options).fit(module, data)

    rounds, module = FederatedRounds(rounds=3, **local), tiny.module(base, learning_rate=0.02)
    data, scoring = PromptDataModule(RECORDS, RECORDS[:3], group_column="site", seed=0), InfluenceScoring("dot")
    tiny.trainer(folder / "default", callbacks=[scoring, rounds], **cpu_options(devices), **options).fit(module, data)

    opened, digest = [], formats.file_digest
    formats.file_digest = lambda path: opened.append(path.stem) or digest(path)
    rounds = FederatedRounds(
        rounds=2, partition="files", clusters=2, warmup_rounds=0, keep_ratios=0.5, client_ranks=[3, 1]
    )
    trainer = tiny.trainer(folder / "fedhft", callbacks=[rounds], **cpu_options(devices))
    trainer.fit(tiny.module(base, cls=LoRAClassifier, labels=["a", "b", "c"]), tiny.classification_data(sites, 0.3))
    formats.file_digest = digest
    assert opened == ["a", "b", "c"][trainer.global_rank :: devices]


def plain_loop(base):
    module, rows = tiny.module(base, {"lora_dropout": 0.2}), tiny.load_rows(RECORDS)
    module.configure_model()
    trained, weights = {n: p for n, p in module.named_parameters() if p.requires_grad}, tiny.trained_weights(module)
    for round_ in range(3):
        ends = []
        for client in sample_participants(3, 0.7, 0, round_):
            module.load_state_dict(weights, strict=False)
            ids, optimizer = (
                [r for r in range(16) if SITES[r] == "abc"[client]],
                torch.optim.AdamW(trained.values(), weight_decay=0),
            )
            seed, updates = int(np.random.SeedSequence([0, client]).generate_state(1)[0]), []
            for epoch in (2 * round_, 2 * round_ + 1):
                (plan,) = training_plan(
                    *rows.ids_and_lengths(ids), batch_size=2, processes=1, accumulation=2, seed=seed, epoch=epoch
                )
                updates += [[*plan[start : start + 2], []][:2] for start in range(0, len(plan), 2)]
            torch.manual_seed(int(np.random.SeedSequence([0, round_, client]).generate_state(1)[0]))
            for step, batches in enumerate(updates):
                found = [module.step_losses(rows.batch(batch)) for batch in batches]
                loss = sum(part.loss.sum() for part in found) / sum(part.targets.sum() for part in found)
                optimizer.zero_grad()
                (loss + 1.5 * sum((p - weights[name]).square().sum() for name, p in trained.items())).backward()
                nn.utils.clip_grad_norm_(trained.values(), 0.5)
                optimizer.param_groups[0]["lr"] = 0.02 * 0.9**round_ * (1 - step / len(updates))
                optimizer.step()
            ends.append((len(ids), tiny.trained_weights(module)))
        weights = {name: sum(n * end[name] for n, end in ends) / sum(n for n, _ in ends) for name in weights}
    return {name.removeprefix("model.").replace(".default", ""): value for name, value in weights.items()}


def test_a_run_equals_a_plain_loop_in_one_process_and_in_two(base, tmp_path):
    sites = [tiny.write_jsonl(tmp_path / f"{site}.jsonl", [r for r in RECORDS if r["site"] == site]) for site in "abc"]
    whole_runs(tmp_path / "1", base, sites, 1)
    on_two_ranks(whole_runs, tmp_path / "2", base, sites, 2)
    expected = plain_loop(base)
    for run in tmp_path.glob("[12]/[cf][oi]*/version_0"):
        assert_near(read_adapter(run), expected, 1e-3)
    for read in (read_adapter, read_scores):
        assert_near(*(read(tmp_path / ranks / "default/version_0") for ranks in "12"), 1e-4)
    one, two = (tmp_path / ranks / "fedhft/version_0" for ranks in "12")
    assert_near(read_adapter(one), read_adapter(two), 1e-5)
    assert read_csv(one / "federated/clients.csv") == read_csv(two / "federated/clients.csv")
    assert {"local/f1", "personalised/accuracy_worst", "global/loss"} < read_csv(two / "federated/rounds.csv")[0].keys()


INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(INPUTS, INPUTS[:, :3].argmax(1), strict=True))


def fit(folder, *arguments, module=None, rows=ROWS, callbacks=(), checkpoint=None, trainer=None, **options):
    rounds, module = FederatedRounds(*arguments, loss_fn=loss_fn, **options), module or PeftClassifier()
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = tiny.trainer(folder, callbacks=[rounds, *callbacks], enable_checkpointing=saves, **trainer or {})
    trainer.fit(module, RowDataModule(rows[:42], rows[42:], batch_size=5, seed=0), ckpt_path=checkpoint)
    return rounds, module.cpu().eval(), max(folder.glob("version_*")) / "federated"


@pytest.mark.parametrize("name", AGGREGATORS)
@pytest.mark.usefixtures("quick_plots")
def test_each_aggregator_resumes_exactly_and_exports_what_it_measured(name, tmp_path, monkeypatch):
    options = {"client_ranks": [2, 1]} if AGGREGATORS[name].mixes_ranks else {}
    options |= {"clusters": 2, "warmup_rounds": 1, "keep_ratios": [0.5, 1]} if name == "fedhft" else {}
    options |= {"beta": 1.0, "sample_rate": 0.75}
    _, whole, expected = fit(tmp_path, name, 4, 3, **options)
    monkeypatch.setattr("lightning_lora.federated.upload_buffer._BYTES_IN_MEMORY", 500)
    half = fit(tmp_path, name, 4, 1, **options)[2]
    rounds, module, folder = fit(tmp_path, name, 4, 3, checkpoint=half / "round.ckpt", **options)
    assert_near(tiny.trained_weights(module), tiny.trained_weights(whole), 0)
    assert [read_csv(folder / f) for f in ("rounds.csv", "clients.csv")] == [
        read_csv(expected / f) for f in ("rounds.csv", "clients.csv")
    ]
    assert not list(tmp_path.rglob(".*"))

    with pytest.raises(InputError, match="merge is for our own modules"):
        rounds.export(module, folder / "own", merge=True)
    rounds.export(module, folder / "own", client=1)
    own = json.loads((folder / "partition.json").read_text())["1"]["validation"]
    losses = {
        "global": read_csv(folder / "rounds.csv")[-1]["global/loss"],
        "own": read_csv(folder / "clients.csv")[-3]["personalised/loss"],
    }
    for (adapter, loss), ids in zip(losses.items(), (range(18), own), strict=True):
        plain, (inputs, labels) = (
            PeftModel.from_pretrained(PeftClassifier.base_network(), folder / adapter),
            zip(*(ROWS[42 + i] for i in ids), strict=True),
        )
        assert_near(cross_entropy(plain(torch.stack(inputs)), torch.stack(labels)), float(loss))
    assert_near(module.network(INPUTS), whole.network(INPUTS), 0)
    assert_near(
        module.network(INPUTS), PeftModel.from_pretrained(PeftClassifier.base_network(), folder / "global")(INPUTS)
    )
    if name == "ffa_lora":
        assert (
            module.network.base_model.model[0]
            .lora_A["default"]
            .weight.equal(PeftClassifier().network.base_model.model[0].lora_A["default"].weight)
        )


def test_an_external_modules_idle_batch_trains_nothing(tmp_path):
    ends = []
    for first in (ROWS[0], (ROWS[0][0] * 9, ROWS[0][1])):
        options = {"partition": [0] + [1] * 41, "trainer": {"accumulate_grad_batches": 2}}
        _, module, _ = fit(tmp_path, OnlyTheLast(), rounds=1, rows=[first, *ROWS[1:]], **options)
        ends.append(tiny.trained_weights(module))
    assert_near(*ends, 0)


class OnlyTheLast(Aggregator):
    def aggregate(self, uploads, round):
        self.state = dict(uploads[-1].arrays)


@pytest.mark.parametrize("name", ["fedavg", "flora"])
@pytest.mark.usefixtures("quick_plots")
def test_a_gain_is_the_first_order_drop_of_the_trusted_loss_and_wrong_labels_come_last(tmp_path, name):
    rows = [
        (inputs, (label + 1) % 3 if index % 3 == 1 and index < 42 else label)
        for index, (inputs, label) in enumerate(ROWS)
    ]
    first = fit(tmp_path, name, rounds=1, rows=rows, partition=[0, 1, 2] * 14, module=PeftClassifier(0.3))[2]
    assert min(read_csv(first / "clients.csv"), key=lambda line: float(line["contribution"]))["client"] == "1"
    folder = fit(tmp_path, name, rounds=2, partition=[0, 1, 2] * 14, round_decay=0.01, module=PeftClassifier(0.3))[2]
    before, after = (float(line["global/loss"]) for line in read_csv(folder / "rounds.csv"))
    assert sum(float(line["gain"]) for line in read_csv(folder / "clients.csv")[3:]) / 3 == pytest.approx(
        before - after, 0.03
    )


def test_a_client_that_diverges_is_named_and_the_round_goes_on(tmp_path):
    rows = [(INPUTS[0] * torch.nan, ROWS[0][1]), *ROWS[1:]]
    with pytest.warns(InputWarning, match=r"without client bad's upload: .*0/A is not finite"):
        _, module, folder = fit(tmp_path, FedAvg(), rounds=2, rows=rows, partition=["bad"] + ["good"] * 41)
    assert module.network(INPUTS).isfinite().all()
    assert [line["federated/rejected"] for line in read_csv(folder / "rounds.csv")] == ["1", "1"]


@pytest.mark.usefixtures("quick_plots")
def test_the_best_round_is_kept_in_either_direction_and_checkpoints_within_a_round_are_refused(tmp_path):
    step = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint(tmp_path / "step.ckpt"))
    saving = ModelCheckpoint(tmp_path / "checkpoints", save_top_k=-1)
    for mode, best in ((None, 5), ("max", 2)):
        _, whole, folder = fit(
            tmp_path, "flora", 2, 5, evaluate_every_n_rounds=2, mode=mode, callbacks=[step, saving][: 1 + bool(mode)]
        )
        assert [bool(line["global/loss"]) for line in read_csv(folder / "rounds.csv")] == [
            False,
            True,
            False,
            True,
            True,
        ]
        assert torch.load(folder / "best.ckpt", weights_only=True)["epoch"] + 1 == best
    for checkpoint in (folder / "best.ckpt", min((tmp_path / "checkpoints").iterdir())):
        assert_near(fit(tmp_path, "flora", 2, 5, checkpoint=checkpoint)[1].network(INPUTS), whole.network(INPUTS), 0)
    for arguments, name, message in [
        (("flora", 2), tmp_path / "step.ckpt", "within a round"),
        (("flora", 3), folder / "best.ckpt", "other clients"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(tmp_path, *arguments, checkpoint=name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_clients": 43}, "42 training rows cannot give each of 43"),
        ({"partition": "column"}, "has no client"),
        ({"partition": [0, 1]}, "each of the 42 train rows"),
        ({"partition": "files"}, "the datamodule reads none"),
        ({"partition": "iid", "beta": 1.0}, "Drop one"),
        ({"client_ranks": [3]}, "the adapter's 2"),
        ({"sample_rate": 0}, "sample_rate is 0"),
        ({"trainer": {"limit_train_batches": 3}}, "limit_train_batches is set"),
        ({"callbacks": [InfluenceScoring("tracin")]}, "tracin, in influence.estimator, cannot be used with federated"),
        ({"callbacks": [LossTrajectories()]}, "LossTrajectories cannot be used with federated"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, options, message):
    module = PeftClassifier()
    module.training_step = lambda batch: pytest.fail("It trained.")
    with pytest.raises(InputError, match=message):
        fit(tmp_path, module=module, **options)


@pytest.mark.usefixtures("command_line")
@pytest.mark.parametrize("kind", soak_except(tiny.KINDS, "causal", "classifier"), indirect=True)
def test_each_kind_on_the_command_line(kind, train_file, capsys):
    is_classifier, run = kind.preset == "classify", Path("lightning_logs/version_0")
    more = ["--data.label_column=kind"] if is_classifier else ["--model.answer_metrics=false"]
    more += [
        f"--federated.{option}" for option in ("num_clients=3", "rounds=2", "clusters=2", "warmup_rounds=0", "beta=5")
    ]
    data = ["--data.train", train_file, "--data.validation=0.4", "--data.group_column=kind"]
    main(
        ["fit", f"--config={kind.preset}", "--config=federated", "--model.model_name_or_path", kind.base, *data, *more]
    )
    assert "fedhft: 2 rounds with 3 clients" in capsys.readouterr().out
    board, last = EventAccumulator(str(run)).Reload(), read_csv(run / "federated/rounds.csv")[-1]
    for name in (
        "local/loss",
        "personalised/loss_spread",
        "global/loss",
        "federated/bytes_up",
        "federated/aggregation_error",
    ):
        assert [(event.step, event.value) for event in board.Scalars(name)][1:] == [
            (2, pytest.approx(float(last[name])))
        ]
    assert len(board.Scalars("contribution/2")) == 2
    assert set(board.Tags()["images"]) == {"federated/partition", "federated/memberships"}
    assert read_metrics(run)["personalised/loss"] == pytest.approx(float(last["personalised/loss"]))

    main(["export", "--ckpt_path", str(run / "federated/round.ckpt"), "--cluster=1", "--output=cluster"])
    main(["export", "--ckpt_path", str(run / "federated/best.ckpt"), "--client=2", "--output=client"])
    assert_near(
        *(load_file(folder / "adapter_model.safetensors") for folder in (Path("cluster"), run / "federated/cluster_1"))
    )
    main(["validate", "--config", str(run / "config.yaml"), "--model.adapter", str(run / "adapter")])
    again = read_metrics(run.with_name("version_1"))
    assert again["val/loss"] == pytest.approx(float(last["global/loss"]))


@pytest.mark.parametrize("name", ["flora", "fedex_lora"])
def test_corrections_of_transposed_layers_are_in_the_adapter_and_the_checkpoint(bases, train_file, tmp_path, name):
    base, data = bases["gpt2"], PromptDataModule(train_file, train_file)
    module, before = tiny.module(base, {"target_modules": "all-linear"}, learning_rate=0.05), []
    watch = LambdaCallback(
        on_validation_end=lambda _, module: before.append(module(batch["input_ids"].to(module.device)))
    )
    batch = tiny.load_rows(train_file).batch([0])
    tiny.trainer(tmp_path, callbacks=[FederatedRounds(name, 2, 2), watch]).fit(module, data)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "version_0/adapter")
    loaded = LoRACausalLM.load_from_checkpoint(tmp_path / "version_0/federated/round.ckpt", map_location="cpu")
    assert plain.peft_config["default"].r > 3
    for logits in (plain.merge_and_unload()(batch["input_ids"]).logits, loaded.eval()(batch["input_ids"])):
        assert_near(logits, before[-1])
    assert_near(module.eval()(batch["input_ids"].to(module.device)), before[-1])


def test_a_stop_within_a_round_leaves_the_round_before_and_our_checkpoints_resume(base, train_file, tmp_path):
    def run(rounds, *callbacks, checkpoint=None):
        module, data = tiny.module(base, {"lora_dropout": 0.2}), PromptDataModule(train_file, train_file)
        callbacks = [FederatedRounds("flora", 2, rounds), *callbacks]
        trainer = tiny.trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(module, data, ckpt_path=checkpoint)
        return trainer, module, data

    def stop(trainer, *_):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(tmp_path / "step.ckpt")
            trainer.should_stop = True

    with pytest.warns(InputWarning, match="stopped within round 2"):
        trainer, module, data = run(2, LambdaCallback(on_train_batch_end=stop))
    folder = tmp_path / "version_0/federated"
    for checkpoint in (None, folder / "round.ckpt", trainer.checkpoint_callback.best_model_path):
        (found,) = tiny.trainer(tmp_path / "later").validate(module, data, checkpoint, verbose=False)
        assert found["val/loss"] == pytest.approx(float(read_csv(folder / "rounds.csv")[0]["global/loss"]))
    with pytest.raises(InputError, match="within a round"):
        LoRACausalLM.load_from_checkpoint(tmp_path / "step.ckpt")
    with pytest.raises(InputError, match=r"Raise federated\.rounds"):
        run(1, checkpoint=folder / "round.ckpt")
    assert_near(*(tiny.trained_weights(run(2, checkpoint=c)[1]) for c in (None, folder / "round.ckpt")), 0)


def test_the_default_aggregator_equals_a_plain_loop(tmp_path):
    owners, sizes = [0] * 25 + [1] * 12 + [2] * 5, [25, 12, 5]
    _, found, _ = fit(tmp_path, rounds=3, partition=owners, trainer={"accumulate_grad_batches": 2})
    module = PeftClassifier()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    model = previous = nn.utils.parameters_to_vector(trained).detach()
    drifts = [0 * model] * 3
    for round_ in range(3):
        start, updates = model + 0.6 * (model - previous), []
        for client, drift in enumerate(drifts):
            ids = [row for row, owner in enumerate(owners) if owner == client]
            seed = int(np.random.SeedSequence([0, client]).generate_state(1)[0])
            (plan,) = training_plan(ids, None, batch_size=5, processes=1, accumulation=2, seed=seed, epoch=round_)
            steps = [list(plan[first : first + 2]) for first in range(0, len(plan), 2)]
            nn.utils.vector_to_parameters(start.clone(), trained)
            (optimizer,), _ = module.configure_optimizers()
            torch.manual_seed(int(np.random.SeedSequence([0, round_, client]).generate_state(1)[0]))
            for batches in steps:
                optimizer.zero_grad()
                for batch in batches:
                    (loss_fn(module, default_collate([ROWS[row] for row in batch])).mean() / 2).backward()
                optimizer.step()
                end = nn.utils.parameters_to_vector(trained).detach() - drift / len(steps)
                nn.utils.vector_to_parameters(end.clone(), trained)
            updates.append(end + drift - start)
        mean = sum(size * update for size, update in zip(sizes, updates, strict=True)) / 42
        drifts = [(update - mean).bfloat16().float() for update in updates]
        model, previous = start + mean, model
    nn.utils.vector_to_parameters(model, trained)
    assert_near(found.network(INPUTS), module.eval().network(INPUTS), 1e-3)


@pytest.mark.parametrize(("max_steps", "expected"), [(4, [[2, 1, 1]]), (9, [[5, 3, 1]]), (11, [[5, 3, 1], [1, 0, 1]])])
def test_max_steps_is_shared_among_the_clients_of_a_last_whole_round(tmp_path, max_steps, expected):
    owners, steps = [0] * 25 + [1] * 12 + [2] * 5, np.zeros((10, 3), dtype=int)
    owner_of_input = {float(inputs[0]): owner for (inputs, _), owner in zip(ROWS, owners, strict=False)}

    def count(trainer, _module, batch, _index):
        steps[trainer.current_epoch, owner_of_input[float(batch[0][0, 0])]] += 1

    options = {"callbacks": [LambdaCallback(on_train_batch_start=count)], "trainer": {"max_steps": max_steps}}
    _, _, folder = fit(tmp_path, partition=owners, evaluate_every_n_rounds=5, **options)
    assert steps[steps.any(1)].tolist() == expected
    rounds = read_csv(folder / "rounds.csv")
    assert [bool(line["global/loss"]) for line in rounds] == [False] * (len(expected) - 1) + [True]
    assert len(torch.load(folder / "round.ckpt", weights_only=True)["callbacks"]["FederatedRounds"]["rounds"]) == len(
        rounds
    )


@pytest.mark.parametrize("name", ["clustered", "flora"])
@pytest.mark.parametrize("scorer", [InfluenceScoring, DataAudit])
def test_rows_are_scored_and_audited_with_the_model_that_the_run_saves(bases, train_file, tmp_path, name, scorer):
    module = tiny.module(bases["bert"], cls=LoRAClassifier, learning_rate=0.02)
    rounds = FederatedRounds(name, 2, 3, monitor="global/loss", mode="max")  # The best round is not the last.
    callbacks = [scorer(), rounds, ModelCheckpoint(monitor="val/accuracy", mode="max")]
    data = tiny.classification_data(train_file, tiny.records(6, seed=1))
    tiny.trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True).fit(module, data)
    assert module.best.epoch < 3
    saved = LoRAClassifier(adapter=tmp_path / "version_0/adapter")
    tiny.trainer(tmp_path, callbacks=[scorer()]).validate(saved, data, verbose=False)
    during, after = tmp_path / "version_0", tmp_path / "version_1"
    if scorer is InfluenceScoring:
        assert_near(read_scores(during), read_scores(after), 1e-3)
    assert_near(
        *([float(line["suspicion"]) for line in read_csv(run / "audit/rows.csv")] for run in (during, after)), 1e-3
    )


def test_a_run_that_names_no_aggregator_resumes_with_its_checkpoints(tmp_path):
    _, whole, _ = fit(tmp_path, "fedhft", 2, 2)
    half = fit(tmp_path, "fedhft", 2, 1)[2]
    _, resumed, _ = fit(tmp_path, num_clients=2, rounds=2, checkpoint=half / "round.ckpt")
    assert_near(tiny.trained_weights(resumed), tiny.trained_weights(whole), 0)


def test_only_what_validation_logs_is_global(tmp_path):
    module = PeftClassifier()
    module.on_train_batch_end = lambda *_: module.log("loss", 99.0)
    assert float(read_csv(fit(tmp_path, rounds=1, module=module)[2] / "rounds.csv")[0]["global/loss"]) < 2


def test_validation_files_go_to_their_own_clients(tmp_path):
    def pairs(train, validation):
        sources = {"train": train, "validation": validation}
        sources = {
            k: str(tmp_path / v) if isinstance(v, str) else [tmp_path / name for name in v] for k, v in sources.items()
        }
        return [(a.stem, b.stem) for a, b in zip(*assign_client_files(sources, 1).values(), strict=True)]

    for name in ("t/paris", "t/berlin", "v/paris", "v/berlin", "v1", "v2", "v3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert pairs(["t/paris", "t/berlin"], ["v1", "v2"]) == [("berlin", "v2"), ("paris", "v1")]
    assert pairs("t/*", ["v/paris", "v/berlin"]) == [("berlin", "berlin"), ("paris", "paris")]
    for validation in ("v[12]", ["v1", "v2", "v3"]):
        with pytest.raises(InputError, match="not clear which"):
            pairs("t/*", validation)


@pytest.mark.usefixtures("quick_plots")
def test_conflicting_clients_end_on_their_own_last_models_whatever_the_global_loss(tmp_path):
    halves = 3 * torch.randn(50, 4, 4, generator=torch.Generator().manual_seed(0))
    inputs = torch.stack([halves, -halves], 1).flatten(0, 2)  # Each client has as many rows of both classes.
    rows = [(row, (row[0] > 0).long() ^ index % 2) for index, row in enumerate(inputs)]
    owners = {"train": [0, 1, 2, 3] * 80, "validation": [0, 1, 2, 3] * 20}
    callbacks = [
        FederatedRounds(rounds=6, partition=owners, local_epochs=4, loss_fn=loss_fn),
        ModelCheckpoint(monitor="val/loss"),
    ]
    trainer = tiny.trainer(tmp_path, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(PeftClassifier(0.2), RowDataModule(rows[:320], rows[320:], batch_size=80, seed=0))
    folder = tmp_path / "version_0/federated"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["memberships"], manifest["best"]["monitor"]) == ([[1, 0], [0, 1]] * 2, "personalised/loss")
    for cluster in (0, 1):
        own = PeftModel.from_pretrained(PeftClassifier.base_network(), folder / f"cluster_{cluster}")
        assert (own(inputs).argmax(1) == (inputs[:, 0] > 0).long() ^ cluster).float().mean() > 0.8
