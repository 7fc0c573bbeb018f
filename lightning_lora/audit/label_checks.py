"""Judging the rows' labels, whether each is a class, a set of classes or a score.

Each function takes one or more *embeddings* of the same rows, such as those of the frozen and of the trained model. It
also takes ``groups``, a number for each row that is equal for rows which repeat each other with the same label.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lightning_lora.audit.calibration import CheckedClasses, calibrated_posterior, is_informative
from lightning_lora.audit.findings import Finding
from lightning_lora.audit.labels import CONFUSED_SHARE, blend_models, fit_noise_model, wrong_label_probability
from lightning_lora.audit.result import FLAGGING_THRESHOLD, Confusion, RowFinding, Suggestion
from lightning_lora.audit.ridge import LeaveOneOutRidge, first_of_groups, kernel_features
from lightning_lora.audit.rows import AuditedRows
from lightning_lora.audit.scores import audit_scores
from lightning_lora.audit.verdicts import (
    SURE_PROBABILITY,
    Verdict,
    blend_suspicions,
    caveats_on_checked_rows,
    evidence_weights,
)
from lightning_lora.core.text import counted, listing

MIN_CLASS_ROWS = 10
"""A class with fewer distinct rows looks wrong to any classifier, so its rows are not judged."""

_MIN_CLASS_ROWS_TO_BE_SURE = 30
_MIN_SCORED_ROWS = 30
_MIN_KEPT_SHARE = 0.2
"""A label is not judged if a smaller share of its rows would keep it, since its class would all but vanish."""
_HIGHEST_UNFLAGGED_SUSPICION = 0.49
_WEAK_MODEL = (
    "The model tells these classes apart poorly, so few rows are flagged. The order of the rows is still of use. Try a "
    "model that suits the texts better, audit within a fit, or review some rows."
)


def pair_embeddings(together: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return embeddings of pairs of texts, in which the pair as a whole and how its texts differ weigh alike.

    Args:
        together: The embedding of each pair as one sequence, with shape ``(rows, width)``.
        first: The embedding of each pair's first text alone.
        second: The embedding of each pair's second text alone.
    """
    first = normalize(first)
    second = normalize(second)
    parts = [normalize(together), (first - second).abs(), (first * second).sum(1, keepdim=True)]
    return torch.cat([(part / part.var(0).sum().sqrt()).nan_to_num(posinf=0, neginf=0) for part in parts], 1)


def check_classes(
    rows: AuditedRows,
    embeddings: Sequence[Tensor],
    groups: Tensor,
    checked: Mapping[int, int],
    outside: Tensor,
    harm_log_odds: Tensor,
) -> Verdict:
    """Judge labels of which each is one class.

    Args:
        rows: The audited rows.
        embeddings: Each holds the embeddings of the audited rows, followed by those of the ``outside`` rows.
        groups: The groups of the audited rows.
        checked: The true classes of some rows, by index.
        outside: The true classes of trusted rows that are not among the audited ones.
        harm_log_odds: What each row's harm adds to the log-odds that its label is wrong.
    """
    classes = len(rows.classes)
    distinct_rows = first_of_groups(groups).unique()
    is_judged_class = rows.labels[distinct_rows].bincount(minlength=classes) >= MIN_CLASS_ROWS
    if is_judged_class.sum() < 2:
        is_judged_class[:] = False
    rare = [rows.classes[label] for label in rows.labels.unique().tolist() if not is_judged_class[label]]
    caveats = [_too_few_rows(rare)] if rare else []

    judged = torch.zeros(0)
    if is_judged_class.any():
        judged, more_caveats = _class_posterior(rows.labels, is_judged_class, embeddings, groups, checked, outside)
        caveats += more_caveats
    # A row that is not judged has its label as its posterior.
    given = torch.eye(classes)[rows.labels]
    posterior = given.masked_scatter(is_judged_class[rows.labels, None] & is_judged_class, judged)
    posterior[torch.arange(len(rows)), rows.labels] *= (-harm_log_odds).exp()
    posterior = normalize(posterior, p=1)

    kept_shares = (given * (posterior >= FLAGGING_THRESHOLD)).sum(0) / given.sum(0)
    for label in (kept_shares < _MIN_KEPT_SHARE).nonzero().flatten().tolist():
        has_label = rows.labels == label
        # More than half of the mass moves to the label, so the rows keep their order and none is flagged.
        posterior[has_label] = given[has_label].lerp(posterior[has_label], _HIGHEST_UNFLAGGED_SUSPICION)
        caveats.append(
            f"Nearly all rows with the label {rows.classes[label]!r} look like rows of other classes. They are not "
            "flagged, since that would empty the class. Review them, or merge the class with another."
        )
    is_small_class = posterior.argmax(1)[distinct_rows].bincount(minlength=classes) < _MIN_CLASS_ROWS_TO_BE_SURE
    if small_count := int((is_small_class & is_judged_class).sum()):
        caveats.append(
            f"There are fewer than {_MIN_CLASS_ROWS_TO_BE_SURE} distinct rows in {small_count:,} of the classes. The "
            "audit is less reliable for those, and corrects none of their labels by itself, so review their flags."
        )
    return _class_verdict(rows, posterior, given, is_small_class)._replace(caveats=caveats)


def check_label_sets(rows: AuditedRows, embeddings: Sequence[Tensor], groups: Tensor) -> Verdict:
    """Judge labels of which each is a set of classes. Every class is judged as a choice between yes and no."""
    distinct = rows.labels[first_of_groups(groups).unique()]
    is_judged = torch.minimum(distinct.sum(0), (1 - distinct).sum(0)) >= MIN_CLASS_ROWS
    measured = []
    for each in embeddings:
        ridge = _ridge(each, groups)
        wrong_choices = torch.zeros_like(rows.labels)
        for label in is_judged.nonzero().flatten().tolist():
            given = one_hot(rows.labels[:, label].long(), 2).float()
            model = fit_noise_model(ridge, given, may_be_confused=False)
            wrong_choices[:, label] = wrong_label_probability(model.posterior(given), given)
        measured.append(wrong_choices)
    is_wrong = blend_suspicions(measured)

    def to_change(index: int) -> Tensor:
        return is_wrong[index] >= is_wrong[index].max().clamp(max=FLAGGING_THRESHOLD)

    def explain(index: int) -> RowFinding:
        sentences = []
        for verb, has_class in (("have", 0), ("lack", 1)):
            changed = (to_change(index) & (rows.labels[index] == has_class)).nonzero().flatten().tolist()
            if changed:
                sentences.append(f"Similar texts {verb} {listing(repr(rows.classes[label]) for label in changed)}.")
        return RowFinding(Finding.WRONG_LABEL, " ".join(sentences))

    def suggest(index: int) -> Suggestion:
        changed = to_change(index)
        probability = torch.where(changed, is_wrong[index], 1 - is_wrong[index]).prod()
        label = torch.where(changed, 1 - rows.labels[index], rows.labels[index])
        return Suggestion(rows.label_text(label), bool(probability > SURE_PROBABILITY))

    unjudged = [name for name, judged in zip(rows.classes, is_judged.tolist(), strict=True) if not judged]
    return Verdict(is_wrong.amax(1), explain, suggest, caveats=[_too_few_rows(unjudged)] if unjudged else [])


def check_scores(rows: AuditedRows, embeddings: Sequence[Tensor], groups: Tensor) -> Verdict:
    """Judge labels that are numbers. A suggested number is only an estimate, so it never counts as sure."""
    suspicion = torch.zeros(len(rows))
    expected = rows.labels
    caveats = []
    if len(groups.unique()) < _MIN_SCORED_ROWS:
        caveats.append(f"The scores were not judged, because there are fewer than {_MIN_SCORED_ROWS} distinct rows.")
    else:
        audits = [audit_scores(_ridge(each, groups), rows.labels) for each in embeddings]
        suspicions = [audit.suspicion for audit in audits]
        suspicion = blend_suspicions(suspicions)
        expected = audits[int(torch.tensor(evidence_weights(suspicions)).argmax())].expected

    def explain(index: int) -> RowFinding:
        return RowFinding(
            Finding.WRONG_LABEL, f"Similar texts have a score of about {rows.label_text(expected[index])}."
        )

    def suggest(index: int) -> Suggestion:
        return Suggestion(rows.label_text(expected[index]), is_sure=False)

    return Verdict(suspicion, explain, suggest, caveats=caveats)


def _ridge(embeddings: Tensor, groups: Tensor) -> LeaveOneOutRidge:
    return LeaveOneOutRidge(kernel_features(embeddings), first_of_groups(groups))


def _class_posterior(
    labels: Tensor,
    is_judged_class: Tensor,
    embeddings: Sequence[Tensor],
    groups: Tensor,
    checked: Mapping[int, int],
    outside: Tensor,
) -> tuple[Tensor, list[str]]:
    """Return the posterior of the judged rows over the judged classes, and any caveats about it."""
    audited_count = len(labels)
    labels = torch.cat([labels, outside])
    groups = torch.cat([groups, groups.max() + 1 + torch.arange(len(outside))])
    is_judged = is_judged_class[labels]
    given = torch.eye(len(is_judged_class))[:, is_judged_class][labels[is_judged]]
    # Selecting all the rows would only make a large copy.
    judged_embeddings = (each if is_judged.all() else each[is_judged] for each in embeddings)
    models = [fit_noise_model(_ridge(each, groups[is_judged]), given) for each in judged_embeddings]
    suspicions = [wrong_label_probability(model.posterior(given), given) for model in models]
    model = blend_models(models, evidence_weights(suspicions))

    posterior = model.posterior(given)

    # These are the true classes as numbers among the judged classes, with -1 where there is no such number.
    numbers = torch.where(is_judged_class, is_judged_class.cumsum(0) - 1, -1)
    truth = torch.cat([torch.full((audited_count,), -1), numbers[outside]])
    truth[list(checked)] = numbers[list(checked.values())]
    truth = truth[is_judged]
    is_outside = (torch.arange(len(labels)) >= audited_count)[is_judged]
    (inside,) = ((truth >= 0) & ~is_outside).nonzero(as_tuple=True)
    is_wrong = truth[inside] != given[inside].argmax(1)
    is_used = is_informative(wrong_label_probability(posterior[inside], given[inside]), is_wrong)
    trusted = torch.cat([inside[is_used], is_outside.nonzero().flatten()])

    caveats = caveats_on_checked_rows(is_used)
    if len(trusted):
        known = CheckedClasses(trusted, truth[trusted], is_outside[trusted])
        posterior = calibrated_posterior(model, given.argmax(1), known)
    elif model.is_weak:
        caveats.append(_WEAK_MODEL)
    return posterior[~is_outside], caveats


def _class_verdict(rows: AuditedRows, posterior: Tensor, given: Tensor, is_small_class: Tensor) -> Verdict:
    suspicion = wrong_label_probability(posterior, given)
    probabilities, likeliest = posterior.masked_fill(given.bool(), -1).max(1)
    is_flagged = suspicion > FLAGGING_THRESHOLD
    shares = normalize(posterior.T @ given, p=1)
    flagged_pairs = Counter(zip(likeliest[is_flagged].tolist(), rows.labels[is_flagged].tolist(), strict=True))
    confused = {
        pair: count
        for pair, count in flagged_pairs.most_common()
        if shares[pair] > CONFUSED_SHARE and count >= MIN_CLASS_ROWS / 2
    }

    def explain(index: int) -> RowFinding:
        pair = (int(likeliest[index]), int(rows.labels[index]))
        true_class, label = (repr(rows.classes[number]) for number in pair)
        if pair in confused:
            reason = f"{shares[pair]:.0%} of the rows that look like {true_class} have the label {label}."
            return RowFinding(Finding.CONFUSED_CLASS, reason)
        reason = (
            f"Judging by the other rows, the class is {true_class} with a probability of {probabilities[index]:.0%}."
        )
        return RowFinding(Finding.WRONG_LABEL, reason)

    def suggest(index: int) -> Suggestion | None:
        if not suspicion[index]:
            return None
        has_enough_rows = not (is_small_class[rows.labels[index]] or is_small_class[likeliest[index]])
        is_sure = has_enough_rows and bool(probabilities[index] > SURE_PROBABILITY)
        return Suggestion(rows.classes[int(likeliest[index])], is_sure)

    confusions = [
        Confusion(rows.classes[true], rows.classes[label], count) for (true, label), count in confused.items()
    ]
    return Verdict(suspicion, explain, suggest, confusions)


def _too_few_rows(names: Sequence[str]) -> str:
    return (
        f"{counted(len(names), 'label')} could not be judged: {listing(map(repr, names))}. That takes at least "
        f"{MIN_CLASS_ROWS} distinct rows with the label, and as many with another."
    )
