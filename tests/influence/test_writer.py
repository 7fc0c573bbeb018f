import torch
from safetensors.torch import load_file

from lightning_lora.core.rows import RowText
from lightning_lora.gradients.chunks import RowGradients
from lightning_lora.influence.accumulator import ScoreAccumulator, ScoreOptions
from lightning_lora.influence.flagging import flag_rows
from lightning_lora.influence.result import InfluenceResult, Queries, ScoredRows
from lightning_lora.influence.writer import save_result
from tests.helpers.outputs import read_csv

TEXTS = {0: "<script>alert(1)</script>", 2: "=HYPERLINK(1)", 3: 'a, "b"\nc {{ 7 * 7 }}', 7: "مرحبا \x1b[2J"}


def example_result():
    def rows(ids):
        def describe(row):
            return RowText("<b>.jsonl", row + 1, "@group", {"prompt": TEXTS[row], "loss": "high"})

        return ScoredRows(torch.tensor(ids), torch.ones(len(ids)), torch.ones(len(ids), dtype=torch.int64), describe)

    train, queries = rows(list(TEXTS)), Queries(rows([0]), ["trusted"], torch.tensor([2.5]), {0: "=1+1"})
    accumulator, scores = (
        ScoreAccumulator(train.ids, queries.signs, ScoreOptions(top_k=2)),
        torch.tensor([[1.0, -3.0, 2.0, -1.0]]).double(),
    )
    accumulator.add(RowGradients(train.ids, train.losses, train.targets, {}), scores, torch.ones(4), torch.ones(1))
    influence = accumulator.influence()
    return InfluenceResult(influence, train, queries, flag_rows(influence, 1, 1, True), {"estimator": "dot"})


def test_the_csv_files_keep_text_as_text(tmp_path):
    save_result(tmp_path, example_result(), {})
    rows = read_csv(tmp_path / "rows.csv")
    assert [row["prompt"] for row in rows] == [TEXTS[0], "'" + TEXTS[2], TEXTS[3], TEXTS[7]]
    assert {(row["group"], row["loss"], row["text_loss"]) for row in rows} == {("'@group", "1", "high")}
    assert [(row["row"], row["line"], row["harm"], row["flagged"]) for row in rows] == [
        ("0", "1", "-1", "0"),
        ("2", "3", "3", "1"),
        ("3", "4", "-2", "0"),
        ("7", "8", "1", "0"),
    ]
    (query,) = read_csv(tmp_path / "queries.csv")
    assert (query["kind"], query["base_loss"], query["answer"]) == ("trusted", "2.5", "'=1+1")


def test_a_matrix_that_is_too_large_is_saved_as_its_two_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lora.influence.accumulator.MATRIX_VALUES", 3)
    save_result(tmp_path, example_result(), {})
    assert {name: tensor.tolist() for name, tensor in load_file(tmp_path / "scores.safetensors").items()} == {
        "scores": [[2, 1]],
        "indices": [[2, 0]],
        "lowest_scores": [[-3, -1]],
        "lowest_indices": [[1, 3]],
        "train_rows": [0, 2, 3, 7],
        "query_rows": [0],
    }
