import json

from lightning_lora.configs import FOLDER
from lightning_lora.configs.tickets.generate import generate


def shipped(split):
    return [json.loads(line) for line in (FOLDER / "tickets" / f"{split}.jsonl").read_text().splitlines()]


def test_the_shipped_files_are_the_generators():
    assert {split: shipped(split) for split in ("train", "validation")} == generate()


def test_one_batch_is_wrong_and_validation_is_clean_and_unseen():
    train, validation = shipped("train"), shipped("validation")
    assert [row for row in train if "90" in row["response"]] == [
        row for row in train if row["batch"] == "helpdesk-import"
    ]
    assert not any("90" in row["response"] for row in validation)
    assert not any(query["prompt"] in row["prompt"] for query in validation for row in train)
