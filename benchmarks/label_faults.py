"""The labelled data that the audit's benchmarks share, with wrong labels whose right values are known.

`--banking77` is the folder with `train.csv` and `test.csv` of Casanueva et al.
(github.com/PolyAI-LDN/task-specific-datasets). Each seed draws 20 intents with up to 75 rows each, and gives about a
tenth of the rows a wrong label in one of three ways:

`random`: any other intent.
`similar`: the intent whose mean embedding is nearest.
`consistent`: in each of 3 intents, 60% of the rows get the label of one other intent.

`--agnews` is the folder with `train.csv` and `test.csv` of NoisyAG-News (Huang et al., github.com/hhf-hd/NoisyAG-News).
Both have the columns `text` and `label`. The training file's wrong labels are its annotators' own mistakes, and its
column `original_label` has the right ones.

The audit's constants were chosen on half of the intents and on the first half of the news, which `--tuning` selects.
Without that option, a script uses only the other halves.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from harness import read_csv
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 20
ROWS_PER_INTENT = 75
WRONG_FRACTION = 0.1
FAULTY_INTENTS = 3
WRONG_FRACTION_OF_FAULTY_INTENT = 0.6
TRUSTED_ROWS = 100


class Task(NamedTuple):
    """Embedded rows, with the labels that they were given and their right ones, as indices into `classes`."""

    name: str
    seed: int
    texts: list[str]
    embeddings: np.ndarray
    classes: list[str]
    labels: np.ndarray
    truth: np.ndarray

    def trusted_rows(self) -> np.ndarray:
        """Return the indices of the random rows that a person is taken to have checked."""
        return np.random.default_rng(self.seed).choice(len(self.labels), TRUSTED_ROWS, replace=False)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `tasks` reads."""
    parser.add_argument("--banking77", type=Path, required=True, help="the folder of Banking77")
    parser.add_argument("--agnews", type=Path, required=True, help="the folder of the news with two labels each")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds to average over")
    parser.add_argument("--tuning", action="store_true", help="use the rows on which the constants were chosen")


def tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    """Yield a task for each seed and each kind of fault."""
    yield from _banking_tasks(arguments)
    rows = read_csv(arguments.agnews / "train.csv")
    rows = rows[: len(rows) // 2] if arguments.tuning else rows[len(rows) // 2 :]
    names = sorted({row["original_label"] for row in rows})
    labels = np.array([names.index(row["label"]) for row in rows])
    truth = np.array([names.index(row["original_label"]) for row in rows])
    texts = [row["text"] for row in rows]
    embeddings = embed(texts)
    for seed in arguments.seeds:
        yield Task("News", seed, texts, embeddings, names, labels, truth)


@torch.inference_mode()
def embed(texts: list[str]) -> np.ndarray:
    """Return the normalised mean of each text's last hidden states."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL)
    embeddings = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort().split(64):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        states = model(**batch).last_hidden_state
        embeddings[rows] = normalize((states * batch["attention_mask"][..., None]).sum(1))
    return embeddings.numpy()


def _add_faults(embeddings: np.ndarray, truth: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the labels under each kind of fault."""
    labels = {fault: truth.copy() for fault in ("no fault", "random", "similar", "consistent")}
    wrong = generator.choice(len(truth), round(WRONG_FRACTION * len(truth)), replace=False)
    labels["random"][wrong] = (truth[wrong] + generator.integers(1, INTENTS, len(wrong))) % INTENTS

    means = normalize(torch.from_numpy(np.stack([embeddings[truth == intent].mean(0) for intent in range(INTENTS)])))
    nearest = (means @ means.T).fill_diagonal_(-1).argmax(1).numpy()
    labels["similar"][wrong] = nearest[truth[wrong]]

    for right, other in generator.choice(INTENTS, (FAULTY_INTENTS, 2), replace=False):
        rows = generator.permutation(np.flatnonzero(truth == right))
        labels["consistent"][rows[: round(WRONG_FRACTION_OF_FAULTY_INTENT * len(rows))]] = other
    return labels


def _banking_tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    rows = read_csv(arguments.banking77 / "train.csv")
    names = np.random.default_rng(0).permutation(sorted({row["category"] for row in rows}))
    names = names[: len(names) // 2] if arguments.tuning else names[len(names) // 2 :]
    rows = [row for row in rows if row["category"] in names]
    embeddings = embed([row["text"] for row in rows])
    intents = np.array([row["category"] for row in rows])
    for seed in arguments.seeds:
        generator = np.random.default_rng(seed)
        drawn = generator.choice(names, INTENTS, replace=False)
        by_intent = [generator.permutation(np.flatnonzero(intents == name))[:ROWS_PER_INTENT] for name in drawn]
        chosen = np.concatenate(by_intent)
        classes, truth = np.unique(intents[chosen], return_inverse=True)
        texts = [rows[row]["text"] for row in chosen]
        for fault, labels in _add_faults(embeddings[chosen], truth, generator).items():
            yield Task(f"Banking77, {fault}", seed, texts, embeddings[chosen], classes.tolist(), labels, truth)
