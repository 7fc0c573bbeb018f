"""Compare the audit with cleanlab at finding wrong labels, on the same frozen embeddings and with no training.

`label_faults.py` describes the data. Trusted rows are left out of every figure, for both methods.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from harness import make_parser, print_header, print_row
from label_faults import TRUSTED_ROWS, Task, add_data_arguments, tasks
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict

from lightning_lora.audit.analysis import Evidence, RowAnalyzer
from lightning_lora.audit.result import AuditResult
from lightning_lora.audit.review import Decision
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.core.rows import RowText

PROBE_REGULARISATIONS = (1, 10)
REVIEWED = "News, the rows that the audit asks about trusted"


class Verdict(NamedTuple):
    """A method's flags, and its ranking of the rows, in which a higher value is more suspect."""

    flags: np.ndarray
    ranking: np.ndarray


def with_cleanlab(task: Task, regularisation: float) -> Verdict:
    """Run cleanlab on the out-of-fold probabilities of a logistic regression."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    probe = LogisticRegression(C=regularisation, max_iter=1000)
    probabilities = cross_val_predict(probe, task.embeddings, task.labels, cv=5, method="predict_proba")
    flags = find_label_issues(task.labels, probabilities, n_jobs=1)
    return Verdict(flags, -get_label_quality_scores(task.labels, probabilities))


def audit(task: Task, trusted: list[int]) -> AuditResult:
    """Run what the `audit` command runs on its embeddings, given the right labels of the rows `trusted`."""
    texts = [RowText(fields={"text": text}) for text in task.texts]
    rows = AuditedRows("classes", texts, range(len(texts)), "", torch.from_numpy(task.labels), task.classes)
    decisions = {row: Decision("keep") for row in trusted}
    for row in trusted:
        if task.labels[row] != task.truth[row]:
            decisions[row] = Decision("relabel", task.classes[task.truth[row]])
    return RowAnalyzer(rows).analyze(Evidence({"frozen": torch.from_numpy(task.embeddings)}, decisions=decisions))


def measure(task: Task, trusted: list[int]) -> np.ndarray:
    """Return the share flagged, F1 and average precision of the audit, and then of cleanlab with each probe."""
    is_measured = ~np.isin(np.arange(len(task.labels)), trusted)
    is_wrong = (task.labels != task.truth)[is_measured]
    result = audit(task, trusted)
    verdicts = [Verdict(result.is_flagged, result.suspicion)]
    verdicts += [with_cleanlab(task, value) for value in PROBE_REGULARISATIONS]
    figures = np.full((len(verdicts), 3), np.nan)
    for own, (flags, ranking) in zip(figures, verdicts, strict=True):
        own[0] = flags[is_measured].mean()
        if is_wrong.any():
            own[1] = f1_score(is_wrong, flags[is_measured])
            own[2] = average_precision_score(is_wrong, ranking[is_measured])
    return figures


def main() -> None:
    parser = make_parser(__doc__)
    add_data_arguments(parser)
    results = defaultdict(list)
    for task in tasks(parser.parse_args()):
        results[task.name].append(measure(task, []))
        if task.name == "News" and REVIEWED not in results:  # The rows to review do not depend on the seed.
            results[REVIEWED].append(measure(task, list(audit(task, []).to_review)))
        if task.name == "News":
            results[f"News, {TRUSTED_ROWS} random rows trusted"].append(measure(task, task.trusted_rows().tolist()))

    # cleanlab gets the better of its probes in each cell: the lower share flagged, and the higher F1 and precision.
    print_header("Data", "Share flagged", "cleanlab", "F1", "Lowest F1", "cleanlab", "Average precision", "cleanlab")
    for name, runs in results.items():
        ours, *theirs = np.mean(runs, axis=0)
        best = np.max(theirs, axis=0)
        lowest_f1 = np.min(runs, axis=0)[0, 1]
        figures = [ours[0], np.min(theirs, axis=0)[0], ours[1], lowest_f1, best[1], ours[2], best[2]]
        print_row(name, *("" if np.isnan(figure) else figure for figure in figures))


if __name__ == "__main__":
    main()
