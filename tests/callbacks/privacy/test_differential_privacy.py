"""Private training in a Trainer: its updates, its budget, its secrets, and what it refuses."""

import json
import warnings

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from lightning_lora import LoRACausalLM, LoRAClassifier
from lightning_lora.callbacks import (
    ActiveLearning,
    DataAudit,
    DifferentialPrivacy,
    FederatedRounds,
    GradientCapture,
    InfluenceScoring,
    LossTrajectories,
)
from lightning_lora.callbacks.privacy import differential_privacy, gradients
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule, RowDataModule
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import chat_templates, external, runs, tiny
from tests.helpers.marks import soak
from tests.helpers.privacy import history_of, opacus_epsilon
from tests.helpers.processes import cpu_options, on_two_ranks

ROWS = tiny.records(24)
LABELLED = [{"text": row["prompt"], "label": row["kind"]} for row in ROWS]


class Updates(Callback):
    """Records each update's rows on this process, and the weights and gradients with which it was made."""

    def __init__(self):
        self.ids = [[]]
        self.weights = []
        self.gradients = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.ids[-1] += trainer.datamodule.plan(trainer.current_epoch)[trainer.global_rank][index]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self.weights.append(tiny.trained_weights(module))
        self.gradients.append({name: value.grad.cpu().clone() for name, value in trained.items()})
        self.ids.append([])


def fix_secrets(patch, noise=0.0):
    """Make the samples repeatable, and replace each draw of noise with a constant."""
    patch.setattr(differential_privacy, "secret_seed", lambda: 7)
    patch.setattr(gradients, "secret_noise", lambda size, device: torch.full((size,), noise, device=device))


def fit(folder, module, data, *callbacks, privacy=None, ckpt_path=None, **options):
    privacy = privacy or DifferentialPrivacy()
    trainer = tiny.trainer(folder, callbacks=[privacy, *callbacks], **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def read_ledger(folder):
    return json.loads(max(folder.glob("**/privacy.json")).read_text())


def test_a_clipped_update_and_its_noise_equal_those_of_opacus(bases, tmp_path, monkeypatch):
    def classifier():
        base = tiny.save_model(tmp_path / "base", "bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return tiny.module(base, cls=LoRAClassifier, labels=list("abc"))

    fix_secrets(monkeypatch, noise=0.5)
    module, data, updates = classifier(), ClassificationDataModule(LABELLED, batch_size=10), Updates()
    privacy = DifferentialPrivacy(max_grad_norm=0.97)
    fit(tmp_path, module, data, updates, privacy=privacy, accelerator="cpu")
    ((noise_multiplier, sample_rate, steps),) = history_of(read_ledger(tmp_path)["ledgers"]["all rows"])
    assert (sample_rate, steps) == (1 / 3, 3)
    assert {len(ids) for ids in updates.ids[:steps]} != {8}  # The divisor is 8 all the same.

    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer, optimizer

    monkeypatch.setattr(optimizer, "_generate_noise", lambda std, reference, **_: torch.full_like(reference, 0.5 * std))
    trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
    GradSampleModule(module.model.train())
    reference = DPOptimizer(
        torch.optim.SGD(trained.values(), 0),
        noise_multiplier=noise_multiplier,
        max_grad_norm=0.97,
        expected_batch_size=8,
    )
    norms = []
    for ids, weights, found in zip(updates.ids, updates.weights, updates.gradients, strict=False):
        module.load_state_dict(weights, strict=False)
        reference.zero_grad()
        module.row_losses(data.rows("train").batch(ids)).loss.mean().backward()
        norms += torch.cat([value.grad_sample.flatten(1) for value in trained.values()], 1).norm(dim=1).tolist()
        reference.step()
        assert_close(found, {name: value.grad for name, value in trained.items()})
    assert max(norms) > 0.97


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}], ids=["hooked", "one row at a time"])
def test_a_language_models_update_is_the_clipped_sum_of_its_rows_mean_losses(base, tmp_path, monkeypatch, lora):
    fix_secrets(monkeypatch)
    module, data, updates = tiny.module(base, lora), PromptDataModule(ROWS, batch_size=3), Updates()
    privacy = DifferentialPrivacy(max_grad_norm=0.3)
    fit(tmp_path, module, data, updates, privacy=privacy, accumulate_grad_batches=4, max_steps=1)
    module.load_state_dict(updates.weights[0], strict=False)
    trained = [value for value in module.parameters() if value.requires_grad]
    total = 0
    for row in updates.ids[0]:
        loss, targets = module.row_losses(data.rows("train").batch([row]))
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss / targets, trained)])
        total += gradient * min(1, 0.3 / gradient.norm())
    assert_close(torch.cat([part.flatten() for part in updates.gradients[0].values()]), total / 12)


def _train_with_fixed_secrets(folder, base, devices, batch_size, accumulation, options=None):
    with pytest.MonkeyPatch.context() as patch:
        fix_secrets(patch, noise=0.01)
        module = tiny.module(base)
        data = PromptDataModule(ROWS, batch_size=batch_size)
        settings = cpu_options(devices) | (options or {})
        trainer = fit(folder, module, data, accumulate_grad_batches=accumulation, max_epochs=2, **settings)
    torch.save(tiny.trained_weights(module), folder / f"{trainer.global_rank}.pt")


def test_the_updates_do_not_depend_on_accumulation_ranks_or_a_gradient_scaler(base, tmp_path):
    _train_with_fixed_secrets(tmp_path, base, 1, 4, 1)
    expected = torch.load(tmp_path / "0.pt")
    on_two_ranks(_train_with_fixed_secrets, tmp_path, base, 2, 1, 2)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    _train_with_fixed_secrets(tmp_path, base, 1, 2, 2, {"plugins": [scaler]})
    scaled = torch.load(tmp_path / "0.pt")
    # Adam moves a weight by about 0.001 in each update, and rounding may flip the sign of a few tiny gradients.
    assert torch.cat([(scaled[name] - expected[name]).flatten() for name in expected]).abs().median() < 1e-4


def test_equal_seeds_give_other_samples_noise_and_dropout(base, tmp_path, monkeypatch):
    def first_update():
        updates = Updates()
        fit(tmp_path, tiny.module(base, {"lora_dropout": 0.5}), PromptDataModule(ROWS, batch_size=12), updates)
        return updates.ids, torch.cat([part.flatten() for part in updates.gradients[0].values()])

    (ids, noisy), (other_ids, other_noisy) = first_update(), first_update()
    noise_multiplier = read_ledger(tmp_path)["ledgers"]["all rows"]["history"][0]["noise_multiplier"]
    assert ids != other_ids
    assert (noisy - other_noisy).std() == pytest.approx(2**0.5 * noise_multiplier / 12, rel=0.25)
    fix_secrets(monkeypatch)
    (ids, dropped), (other_ids, other_dropped) = first_update(), first_update()
    assert ids == other_ids
    assert not torch.allclose(dropped, other_dropped)


def test_the_covered_files_depend_on_the_rows_only_through_the_noisy_updates(base, tmp_path, monkeypatch):
    monkeypatch.setattr(gradients.PrivateGradients, "add_rows", lambda self, ids: None)
    fix_secrets(monkeypatch, noise=1.0)
    contents = []
    for name, first_row in (("one", ROWS[0]), ("other", {"prompt": "a secret", "response": "kept", "kind": "a"})):
        logger = TensorBoardLogger(tmp_path, name, version="")
        data = PromptDataModule([first_row, *ROWS[1:]], tiny.records(4, seed=1))
        fit(tmp_path, tiny.module(base), data, logger=logger, log_every_n_steps=1)
        folder = tmp_path / name
        files = [*folder.glob("adapter/*"), folder / "privacy.json", folder / "metrics.json"]
        events = EventAccumulator(str(folder)).Reload()
        curves = {tag: [point.value for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
        contents.append({path.name: path.read_bytes() for path in files} | curves)
    assert contents[0] == contents[1]
    assert contents[0]["privacy/epsilon"][-1] == pytest.approx(3, abs=0.01)
    assert json.loads(contents[0]["lightning_lora.json"])["privacy"]["epsilon"] == pytest.approx(3, abs=0.01)


def test_no_private_row_changes_the_settings_of_a_chat_template(tmp_path):
    words = chat_templates.tokenizer("prompt closes reasoning by default")
    base = tiny.save_model(tmp_path / "base", words=words)

    def settings(replies, *callbacks):
        def row(replies):
            turns = [({"role": "user", "content": "k?"}, {"role": "assistant", "content": reply}) for reply in replies]
            return {"messages": [message for turn in turns for message in turn]}

        module, data = LoRACausalLM(base), PromptDataModule([row(["a"]), row(replies)])
        data.trainer = tiny.trainer(tmp_path, callbacks=list(callbacks))
        with warnings.catch_warnings(action="ignore"):
            data.load_for(module)
        return module.data_settings

    cases = [["b"], ["b", "c"], ["<think>\nhm\n</think>\n\nb"]]
    assert len({repr(settings(replies)) for replies in cases}) == len(cases)
    assert len({repr(settings(replies, DifferentialPrivacy())) for replies in cases}) == 1


@pytest.mark.usefixtures("quick_plots")
def test_a_private_checkpoint_resumes_only_under_the_same_kind_of_budget(base, tmp_path):
    fit(tmp_path, tiny.module(base), PromptDataModule(ROWS), FederatedRounds("fedavg", 2, 1))
    checkpoint = tmp_path / "version_0/federated/round.ckpt"
    with pytest.raises(InputError, match="only one of the two is federated"):
        fit(tmp_path, tiny.module(base), PromptDataModule(ROWS), max_epochs=3, ckpt_path=checkpoint)
    with pytest.raises(InputError, match="from a private run, and this run is not private"):
        tiny.trainer(tmp_path, max_epochs=3).fit(tiny.module(base), PromptDataModule(ROWS), ckpt_path=checkpoint)


def test_private_weights_keep_their_epsilon_and_get_no_digest_until_they_are_trained_plainly(base, tmp_path):
    def exported(module, name):
        module.export(tmp_path / name)
        return json.loads((tmp_path / name / "lightning_lora.json").read_text())

    module, data = tiny.module(base), PromptDataModule(ROWS)
    fit(tmp_path, module, data).save_checkpoint(tmp_path / "last.ckpt")
    tiny.trainer(tmp_path).validate(module, data, verbose=False)
    reloaded = LoRACausalLM.load_from_checkpoint(tmp_path / "last.ckpt")
    for manifest in (exported(module, "later"), exported(reloaded, "reloaded")):
        assert manifest["privacy"]["epsilon"] == read_ledger(tmp_path)["epsilon"]
        assert "data_fingerprint" not in manifest
    tiny.trainer(tmp_path).fit(module, data)
    assert {"privacy", "data_fingerprint"} & exported(module, "plain").keys() == {"data_fingerprint"}


def test_the_budget_survives_resuming_within_an_epoch_and_cannot_be_spent_twice(base, tmp_path):
    def train(*callbacks, epsilon=2, **options):
        privacy = DifferentialPrivacy(epsilon)
        return fit(tmp_path, tiny.module(base), PromptDataModule(ROWS), *callbacks, privacy=privacy, **options)

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    train(saving, max_epochs=2, enable_checkpointing=True)
    whole = read_ledger(tmp_path)
    assert whole["epsilon"] == opacus_epsilon(history_of(whole["ledgers"]["all rows"])) == pytest.approx(2, abs=0.01)
    train(max_epochs=2, ckpt_path=tmp_path / "step=4.ckpt")
    assert read_ledger(tmp_path) == whole

    with pytest.raises(InputError, match=r"privacy\.epsilon is 2, of which .* is spent already"):
        train(max_epochs=3, ckpt_path=tmp_path / "step=6.ckpt")
    trainer = train(max_epochs=3, epsilon=4, ckpt_path=tmp_path / "step=6.ckpt")
    history = history_of(read_ledger(tmp_path)["ledgers"]["all rows"])
    assert [steps for _, _, steps in history] == [6, 3]
    assert 3.99 <= trainer.callback_metrics["privacy/epsilon"] == opacus_epsilon(history) <= 4


def _train_clients(folder, base, devices):
    owners = ["small"] * 5 + ["large"] * 12 + ["third"] * 7
    rounds = FederatedRounds("fedprox", rounds=3, partition=owners, local_epochs=2)
    fit(folder, tiny.module(base), PromptDataModule(ROWS, batch_size=4), rounds, **cpu_options(devices))


@pytest.mark.usefixtures("quick_plots")
@pytest.mark.parametrize("devices", [1, soak(2)])
def test_each_federated_client_spends_its_own_budget_over_all_rounds(base, tmp_path, devices):
    if devices == 1:
        _train_clients(tmp_path, base, 1)
    else:
        on_two_ranks(_train_clients, tmp_path, base, 2)
    histories = {name: history_of(ledger) for name, ledger in read_ledger(tmp_path)["ledgers"].items()}
    expected = {"small": [(1 / 2, 12)], "large": [(1 / 3, 18)], "third": [(1 / 2, 12)]}
    assert {name: [entry[1:] for entry in history] for name, history in histories.items()} == expected
    assert all(2.99 <= opacus_epsilon(history) <= 3 for history in histories.values())


def test_a_users_own_module_learns_and_gets_its_step_back(tmp_path):
    inputs = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
    labels = inputs[:, :3].argmax(1)
    inputs[0] = torch.nan
    module = external.MLPClassifier(bias=True)
    module.learning_rate = 1.0
    data = RowDataModule(list(zip(inputs, labels, strict=True))[::-1], batch_size=600)
    with pytest.warns(InputWarning, match="Left out 40 gradients"):
        fit(tmp_path, module, data, privacy=DifferentialPrivacy(8, loss_fn=external.loss_fn), max_epochs=40)
    assert (module.eval().network(inputs).argmax(1) == labels).float().mean() > 0.7
    assert "training_step" not in vars(module)


@pytest.mark.parametrize(
    ("callback", "data_options", "trainer_options", "message"),
    [
        (InfluenceScoring, {}, {}, "InfluenceScoring reports on the training rows"),
        (GradientCapture, {}, {}, "GradientCapture reports on the training rows"),
        (DataAudit, {}, {}, "DataAudit reports on the training rows"),
        (LossTrajectories, {}, {}, "LossTrajectories measures the training rows"),
        (ActiveLearning, {}, {}, "ActiveLearning measures the training rows"),
        (lambda: GradientAccumulationScheduler({0: 2}), {}, {}, "changes the size of the updates"),
        (lambda: FederatedRounds(beta=1.0, num_clients=2), {"group_column": "kind"}, {}, "Dirichlet"),
        (Callback, {"validation": 0.2}, {}, r"data\.validation is 0\.2"),
        (Callback, {"validation": ROWS}, {}, "has the rows of data.train"),
        (Callback, {"tokens_per_batch": 99}, {}, r"data\.tokens_per_batch is 99"),
        (Callback, {}, {"limit_train_batches": 1}, "limit_train_batches"),
    ],
)
def test_what_would_spend_privacy_unaccounted_is_refused(
    base, tmp_path, callback, data_options, trainer_options, message
):
    with pytest.raises(InputError, match=message):
        fit(tmp_path, LoRACausalLM(base), PromptDataModule(ROWS, **data_options), callback(), **trainer_options)


def test_running_statistics_a_large_delta_and_a_plain_checkpoint_are_refused(base, tmp_path):
    privacy = DifferentialPrivacy(loss_fn=external.loss_fn)
    with pytest.raises(InputError, match="running statistics"):
        fit(tmp_path, external.ScheduledClassifier(), RowDataModule([(torch.ones(4), 0)] * 8), privacy=privacy)
    with pytest.raises(InputError, match="one of the 24 rows to be published whole"):
        fit(tmp_path, tiny.module(base), PromptDataModule(ROWS), privacy=DifferentialPrivacy(delta=0.05))
    plain = tiny.trainer(tmp_path)
    plain.fit(tiny.module(base), PromptDataModule(ROWS))
    plain.save_checkpoint(tmp_path / "plain.ckpt")
    with pytest.raises(InputError, match="trained without privacy"):
        fit(tmp_path, tiny.module(base), PromptDataModule(ROWS), max_epochs=2, ckpt_path=tmp_path / "plain.ckpt")


@pytest.mark.usefixtures("command_line")
def test_the_preset_trains_a_classifier_once_its_classes_are_named(bases, tmp_path, capsys):
    train = tiny.write_jsonl(tmp_path / "train.jsonl", LABELLED)
    arguments = ["fit", "--config=classify", "--config=private", f"--model.model_name_or_path={bases['bert']}"]
    arguments += [f"--data.train={train}", "--trainer.max_epochs=2", "--privacy.epsilon=8"]
    with pytest.raises(SystemExit):
        runs.command(*arguments)
    assert """add: --model.labels '["a", "b", "c"]'""" in capsys.readouterr().err
    assert not (tmp_path / "lightning_logs").exists()
    runs.command(*arguments, "--model.labels", '["a", "b", "c"]')
    assert read_ledger(tmp_path)["epsilon"] == pytest.approx(8, abs=0.01)
