"""Each strategy against a loop over single rows, on our modules and on external ones."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.distributions import Categorical
from torch.nn.functional import cosine_similarity

from lightning_lora import LoRAClassifier
from lightning_lora.callbacks import ActiveLearning
from lightning_lora.callbacks.selection.registry import make_selector
from lightning_lora.callbacks.selection.selectors import SelectorOptions
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule, RowDataModule
from lightning_lora.errors import InputError
from lightning_lora.selection import read_pool
from tests.helpers import reference, tiny
from tests.helpers.external import HuggingFaceModule
from tests.helpers.reference import assert_near

pytestmark = pytest.mark.usefixtures("quick_plots")

NAMES = ("entropy", "confidence", "margin", "hidden", "residual")


def module_of(kind, **options):
    options |= {} if kind.preset == "classify" else {"max_new_tokens": 3}
    return tiny.module(kind.base, {"lora_dropout": 0.2}, kind.module, **options)


def ask(folder, module, data, question, *callbacks, strategy=None, **options):
    """What ``question`` makes of the candidates after a first round."""
    answers = []

    def choose(candidates, count):
        answers.append(question(candidates))
        return candidates.rows[:count]

    choose.needs_labels = options.pop("needs_labels", False)
    learning = ActiveLearning(choose, **{"rounds": 2, "query_size": 4, "epochs_per_round": 1} | options)
    tiny.trainer(folder, callbacks=[learning, *callbacks]).fit(module, data)
    return answers[0]


@torch.no_grad()
def alone(model, prompt, kind):
    """A row's logits at each token of the model's own answer, and its hidden state."""
    if kind.preset == "classify":
        output = model.get_base_model().bert(prompt)
        return model.get_base_model().classifier(output.pooler_output), output.pooler_output[0]
    end, is_causal = tiny.tokenizer().eos_token_id, kind.preset == "finetune"
    tokens, logits = prompt if is_causal else prompt.new_full((1, 1), model.config.decoder_start_token_id), []

    def run(tokens):
        inputs = {"input_ids": tokens} if is_causal else {"input_ids": prompt, "decoder_input_ids": tokens}
        return model(**inputs)

    while len(logits) < 3 and not (logits and tokens[0, -1] == end):
        logits.append(run(tokens).logits[0, -1])
        tokens = torch.cat([tokens, logits[-1].argmax().view(1, 1)], 1)
    given = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: given.append(args[0])):
        run(tokens if is_causal else tokens[:, :-1])
    return torch.stack(logits), given[0][0].mean(0)


class AnsweringModule(HuggingFaceModule):
    """An external module that is given a built model, and limits the length of that model's answers."""

    max_new_tokens = 3

    def __init__(self, model):
        super().__init__(build=None)
        self.model = model

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])


@pytest.mark.parametrize("origin", ["native", "external"])
def test_features_are_those_of_each_row_alone_with_the_models_own_answer(kind, tmp_path, origin):
    module, data = module_of(kind), kind.data(tiny.records(9))
    data.load_for(module)
    rows = data.rows("train")
    if origin == "external":
        module.configure_model()

        def collate(ids):
            return {name: part for name, part in rows.batch(ids).items() if name not in ("rows", "prompt_lengths")}

        module, data = AnsweringModule(module.model), RowDataModule(list(rows.ids), collate_fn=collate)

    def both(candidates):
        expected = []
        for row in candidates.rows.tolist():
            batch = tiny.on_device(rows.batch([row]))
            logits, hidden = alone(module.model, batch["input_ids"][:, : batch.get("prompt_lengths", [None])[0]], kind)
            p = logits.softmax(1)
            first, second = p.topk(2).values.T
            residual = p - torch.eye(p.shape[1], device=p.device)[p.argmax(1)]
            means = [part.mean(0) for part in (Categorical(logits=logits).entropy(), first, first - second, residual)]
            expected.append([*means[:3], hidden, means[3]])
        return candidates.features(*NAMES), [torch.stack(column) for column in zip(*expected, strict=True)]

    for found, expected in zip(*ask(tmp_path, module, data, both), strict=True):
        assert_near(found, expected)


def test_a_hidden_label_is_never_read(kind, tmp_path):
    def question(candidates):
        return candidates.rows.tolist(), [*candidates.features(*NAMES), candidates.disagreement()]

    def run():
        return ask(tmp_path, module_of(kind), kind.data(records), question, dropout_passes=2, tokens_per_batch=60)

    records = tiny.records(12)
    hidden, first = run()
    for row in hidden:
        records[row] |= {"response": "z" * (20 - row), "kind": "abc"[row % 3]}
    assert run()[0] == hidden
    for found, expected in zip(run()[1], first, strict=True):
        assert torch.equal(found, expected)
    assert (first[-1] > 0).all()


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("margin", lambda found: -found.features("margin")[0]),
        ("least_confidence", lambda found: 1 - found.features("confidence")[0]),
        ("entropy", lambda found: found.features("entropy")[0]),
        ("loss", lambda found: found.losses()),
    ],
)
def test_the_highest_scores_are_chosen(bases, train_file, tmp_path, name, score):
    def question(candidates):
        chosen = make_selector(name, SelectorOptions()).choose(candidates, 4)
        return chosen, candidates.rows[score(candidates).topk(4).indices]

    module = tiny.module(bases["bert"], cls=LoRAClassifier)
    assert torch.equal(*ask(tmp_path, module, tiny.classification_data(train_file), question, needs_labels=True))


def test_less_equals_its_formula_streamed_stored_and_resumed(base, train_file, validation_file, tmp_path, monkeypatch):
    snapshots, rates, found = [], [], []

    def snapshot(trainer, module, *_):
        if trainer.current_epoch in (1, 3) and trainer.is_last_batch:
            state = trainer.optimizers[0].state
            moments = {
                n: {k: v.clone().cpu() for k, v in state[p].items()} for n, p in module.named_parameters() if p in state
            }
            snapshots.append((tiny.trained_weights(module), sum(rates[-4:]) / 4, moments))

    def fit(checkpoint=None, **options):
        learning = ActiveLearning("less", **{"rounds": 2} | options, query_size=4, epochs_per_round=4, snapshots=2)
        watch = LambdaCallback(
            on_before_optimizer_step=lambda t, m, optimizer: rates.append(optimizer.param_groups[0]["lr"]),
            on_train_batch_end=snapshot,
        )
        data = PromptDataModule(train_file, validation_file, batch_size=2, group_column="kind")
        tiny.trainer(tmp_path, callbacks=[learning, watch]).fit(tiny.module(base), data, ckpt_path=checkpoint)

    monkeypatch.setattr(
        "lightning_lora.selection.candidates.highest", lambda s, n, _: found.append(s) or s.topk(n).indices
    )
    fit(rounds=1)
    checkpoint, store = tmp_path / "version_0/selection/round.ckpt", tmp_path / "store"
    fit()
    fit(checkpoint, store=store)
    passes = tiny.record_passes(monkeypatch)
    fit(checkpoint, store=store, targets=validation_file)
    assert passes == [("Gradients of queries", 5)]

    pool, cosines = read_pool(tmp_path / "version_0"), 0
    train, targets = (
        tiny.load_rows(train_file).batch(pool.unlabeled.tolist()),
        tiny.load_rows(validation_file).batch(range(5)),
    )
    for weights, rate, moments in snapshots[:2]:
        (module := tiny.built_module(base)).load_state_dict(weights, strict=False)
        own, theirs = (reference.row_gradients(module, tiny.on_device(batch)) for batch in (train, targets))
        steps = []
        for name, block in own.items():
            mean = block / (train["labels"] != -100).sum(1).view(-1, 1, 1)
            first, second = moments[name]["exp_avg"], moments[name]["exp_avg_sq"]
            steps.append(((0.9 * first + 0.1 * mean) / (0.999 * second + 0.001 * mean**2 + 1e-8).sqrt()).flatten(1))
        plain = torch.cat([block.flatten(1) for block in theirs.values()], 1)
        cosines += (
            rate / sum(s[1] for s in snapshots[:2]) * cosine_similarity(torch.cat(steps, 1)[:, None], plain, dim=2)
        )
    tasks = [record["kind"] for record in tiny.records(5, seed=1)]
    expected = torch.stack([cosines[:, [kind == task for kind in tasks]].mean(1) for task in set(tasks)]).amax(0)
    assert (len(found), len(set(tasks))) == (3, 3)
    for scores in found:
        assert_near(scores, expected, 1e-3)


def test_a_strategy_that_the_model_cannot_serve_is_refused_before_training(bases, train_file, tmp_path):
    numbers = ClassificationDataModule([{"text": "k" * n, "label": n / 3} for n in range(1, 9)])
    for strategy, module, data, message in [
        ("bald", tiny.module(bases["llama"], max_new_tokens=1), PromptDataModule(train_file), "no dropout"),
        ("less", tiny.module(bases["llama"]), PromptDataModule(train_file), "no rows to aim at"),
        ("margin", tiny.module(bases["bert"], cls=LoRAClassifier), numbers, "Choose k_center"),
    ]:
        trainer = tiny.trainer(tmp_path, callbacks=[ActiveLearning(strategy, query_size=2)])
        with pytest.raises(InputError, match=message):
            trainer.fit(module, data)
        assert trainer.global_step == 0
