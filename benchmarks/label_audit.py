"""Compare the label audit with cleanlab at finding wrong labels, on the same frozen embeddings and with no training.

`--banking77` is the `train.csv` of Casanueva et al. (github.com/PolyAI-LDN/task-specific-datasets). Each seed draws 20
intents with up to 75 rows each, and gives about a tenth of the rows a wrong label in one of three ways:

`random`: any other intent.
`similar`: the intent whose mean embedding is nearest.
`consistent`: in each of 3 intents, 60% of the rows get the label of one other intent.

`--agnews` is a CSV file of NoisyAG-News (Huang et al., github.com/hhf-hd/NoisyAG-News) with the columns `text`, `label`
and `original_label`. Its wrong labels are its annotators' own mistakes.

The audit's constants were chosen on half of the intents and on the first half of the news, which `--tuning` selects.
Without that option, the script uses only the other halves.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from harness import make_parser, print_header, print_row, read_csv
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from lightning_lora.audit.labels import audit_labels, calibrate

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INTENTS = 20
ROWS_PER_INTENT = 75
WRONG_FRACTION = 0.1
FAULTY_INTENTS = 3
WRONG_FRACTION_OF_FAULTY_INTENT = 0.6
TRUSTED_ROWS = 100
PROBE_REGULARISATIONS = (1, 10)


class Task(NamedTuple):
    """Embedded rows, with the labels that they were given and their right ones."""

    embeddings: np.ndarray
    labels: np.ndarray
    truth: np.ndarray


class Verdict(NamedTuple):
    """A method's flags, and its ranking of the rows, in which a higher value is more suspect."""

    flags: np.ndarray
    ranking: np.ndarray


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


def add_faults(embeddings: np.ndarray, truth: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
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


def banking_tasks(arguments: argparse.Namespace) -> Iterator[tuple[str, Task]]:
    """Yield a task for each seed and each kind of fault."""
    rows = read_csv(arguments.banking77)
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
        _, truth = np.unique(intents[chosen], return_inverse=True)
        for fault, labels in add_faults(embeddings[chosen], truth, generator).items():
            yield f"Banking77, {fault}", Task(embeddings[chosen], labels, truth)


def news_task(arguments: argparse.Namespace) -> Task:
    """Return half of the news, with its annotators' labels."""
    rows = read_csv(arguments.agnews)
    rows = rows[: len(rows) // 2] if arguments.tuning else rows[len(rows) // 2 :]
    names = sorted({row["original_label"] for row in rows})
    labels = np.array([names.index(row["label"]) for row in rows])
    truth = np.array([names.index(row["original_label"]) for row in rows])
    return Task(embed([row["text"] for row in rows]), labels, truth)


def with_cleanlab(task: Task, regularisation: float) -> Verdict:
    """Run cleanlab on the out-of-fold probabilities of a logistic regression."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    probe = LogisticRegression(C=regularisation, max_iter=1000)
    probabilities = cross_val_predict(probe, task.embeddings, task.labels, cv=5, method="predict_proba")
    flags = find_label_issues(task.labels, probabilities, n_jobs=1)
    return Verdict(flags, -get_label_quality_scores(task.labels, probabilities))


def with_audit(task: Task, trusted: np.ndarray | None = None) -> Verdict:
    """Run the audit, and calibrate it on the rows with the indices `trusted` if there are any."""
    suspicion = audit_labels(torch.from_numpy(task.embeddings), torch.from_numpy(task.labels)).suspicion
    if trusted is not None:
        suspicion = calibrate(suspicion, {int(row): bool(task.labels[row] != task.truth[row]) for row in trusted})
    return Verdict(suspicion.numpy() > 0.5, suspicion.numpy())


def measure(task: Task, trusted: np.ndarray | None = None) -> np.ndarray:
    """Return the share flagged, F1 and average precision of each method. Trusted rows are left out of all three."""
    is_measured = ~np.isin(np.arange(len(task.labels)), [] if trusted is None else trusted)
    is_wrong = (task.labels != task.truth)[is_measured]
    verdicts = [with_audit(task, trusted), *(with_cleanlab(task, value) for value in PROBE_REGULARISATIONS)]
    figures = np.full((len(verdicts), 3), np.nan)
    for own, (flags, ranking) in zip(figures, verdicts, strict=True):
        own[0] = flags[is_measured].mean()
        if is_wrong.any():
            own[1] = f1_score(is_wrong, flags[is_measured])
            own[2] = average_precision_score(is_wrong, ranking[is_measured])
    return figures


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--banking77", type=Path, required=True, help="the training file of Banking77")
    parser.add_argument("--agnews", type=Path, required=True, help="the file of news with two labels for each row")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="the seeds to average over")
    parser.add_argument("--tuning", action="store_true", help="use the rows on which the constants were chosen")
    arguments = parser.parse_args()

    results = defaultdict(list)
    for name, task in banking_tasks(arguments):
        results[name].append(measure(task))
    news = news_task(arguments)
    results["News"].append(measure(news))
    for seed in arguments.seeds:
        trusted = np.random.default_rng(seed).choice(len(news.labels), TRUSTED_ROWS, replace=False)
        results[f"News, {TRUSTED_ROWS} trusted rows"].append(measure(news, trusted))

    # cleanlab gets the better of its probes in each cell: the lower share flagged, and the higher F1 and precision.
    print_header("Data", "Share flagged", "cleanlab", "F1", "cleanlab", "Average precision", "cleanlab")
    for name, runs in results.items():
        ours, *theirs = np.mean(runs, axis=0)
        best = np.max(theirs, axis=0)
        figures = [ours[0], np.min(theirs, axis=0)[0], ours[1], best[1], ours[2], best[2]]
        print_row(name, *("" if np.isnan(figure) else figure for figure in figures))


if __name__ == "__main__":
    main()
