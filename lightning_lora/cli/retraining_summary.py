"""What ``retrain`` prints and saves about the models that it has compared."""

from typing import Any, Literal, NamedTuple

from lightning_lora.core.files import finite_or_none
from lightning_lora.core.text import counted
from lightning_lora.retraining.checks import Arm, RepairCheck, Verdict

FORMAT = "lightning_lora.retraining"
VERSION = 2

_HEADINGS: dict[Arm, str] = {"all_rows": "All rows", "repaired": "Repaired", "control": "Random control"}
_VERDICTS: dict[Verdict, str] = {
    "helped": "The repair helped: that beats both all rows and the random control by more than the seeds' spread.",
    "like_control": "That is better than with all rows, but the random control is not clearly worse.",
    "hurt": "The repair hurt: that is worse by more than the seeds' spread.",
    "within_spread": "The repair made no difference beyond the seeds' spread.",
    "one_seed": "One seed cannot tell a difference from noise. Give --seeds 3 for a verdict.",
}
_UNWANTED = "unwanted/"


class _Criterion(NamedTuple):
    """A metric by which the repair is judged, and whether it is best at its ``min`` or at its ``max``."""

    metric: str
    mode: Literal["min", "max"]


def summary_text(check: RepairCheck, dropped: int, relabelled: int) -> str:
    """Return the table of every metric, and the verdicts."""
    lines = [f"The repair relabels {counted(relabelled, 'row')} and drops {dropped:,}, as the control does at random."]
    if len(check.seeds) > 1:
        lines.append(
            f"Each cell is the mean over {len(check.seeds)} seeds, with their standard deviation as the spread."
        )
    width = max(map(len, check.values), default=0)
    lines += ["", " " * width + "".join(f"{heading:>22}" for heading in _HEADINGS.values())]
    for metric in check.values:
        lines.append(f"{metric:<{width}}" + "".join(f"{_cell(check, metric, arm):>22}" for arm in _HEADINGS))
    lines.append("")
    for metric, mode in _criteria(check):
        subject = metric
        if metric.startswith(_UNWANTED):
            subject = f"The {metric.removeprefix(_UNWANTED)} of the unwanted answers"
        before = check.mean(metric, "all_rows")
        after = check.mean(metric, "repaired")
        lines.append(f"{subject} is {before:.4g} with all rows, and {after:.4g} after the repair.")
        lines.append(_VERDICTS[check.verdict(metric, mode)])
    return "\n".join(lines)


def summary_json(check: RepairCheck, dropped: int, relabelled: int, runs: list[str]) -> dict[str, Any]:
    """Return the contents of ``check.json``. ``runs`` has the folders of the trainings, in their order."""
    metrics = {
        metric: {
            arm: {
                "mean": check.mean(metric, arm),
                "spread": check.spread(metric, arm),
                "values": list(map(finite_or_none, values)),
            }
            for arm, values in arms.items()
        }
        for metric, arms in check.values.items()
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "dropped": dropped,
        "relabelled": relabelled,
        "seeds": check.seeds,
        "verdicts": {metric: check.verdict(metric, mode) for metric, mode in _criteria(check)},
        "metrics": finite_or_none(metrics),
        "runs": {arm: runs[position :: len(_HEADINGS)] for position, arm in enumerate(_HEADINGS)},
    }


def _cell(check: RepairCheck, metric: str, arm: Arm) -> str:
    mean = f"{check.mean(metric, arm):.4g}"
    return mean if len(check.seeds) == 1 else f"{mean} +/- {check.spread(metric, arm):.2g}"


def _criteria(check: RepairCheck) -> list[_Criterion]:
    """Return the accuracy, or else the loss, and then any metric of the unwanted answers."""
    measured = [metric for metric in check.values if not metric.startswith(_UNWANTED)]
    accuracies = [_Criterion(metric, "max") for metric in measured if metric.endswith("accuracy")]
    losses = [_Criterion(metric, "min") for metric in measured if metric.endswith("loss")]
    unwanted = [_Criterion(f"{_UNWANTED}probability", "min"), _Criterion(f"{_UNWANTED}loss", "max")]
    return [*accuracies, *losses][:1] + [criterion for criterion in unwanted if criterion.metric in check.values]
