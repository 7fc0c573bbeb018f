"""Slow and obvious ways to get what the package computes."""

import torch
from torch.nn.functional import cross_entropy


def row_loss(module, batch, row):
    """Return the summed loss of one row alone, without its padding, from the model's own full logits."""
    length = int(batch["attention_mask"][row].sum())
    ids = batch["input_ids"][row : row + 1, :length]
    labels = batch["labels"][row]
    if module.kind == "classifier":
        return module.model(input_ids=ids, labels=labels[None]).loss
    if module.kind == "seq2seq":
        labels = labels[labels != -100]
        return module.model(input_ids=ids, labels=labels[None]).loss * len(labels)
    return cross_entropy(module.model(input_ids=ids).logits[0, :-1], labels[1:length], reduction="sum")


def reply_log_probs(model, rows):
    """Return the summed log-probabilities and the lengths of each pair's replies, from a sequence for each reply."""
    sums, lengths = [], []
    for row in rows.ids:
        pair = rows.tokens[row]
        prompt = pair.ids[: pair.prompt_length]
        for reply in (pair.ids[pair.prompt_length :], pair.second):
            ids = torch.tensor([*prompt, *reply], device=model.device)
            logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            sums.append(-cross_entropy(logits, ids[len(prompt) :], reduction="sum"))
            lengths.append(len(reply))
    return torch.stack(sums).view(-1, 2), torch.tensor(lengths, device=model.device).view(-1, 2)


def pair_losses(policy, start, lengths, loss="dpo", beta=None, label_smoothing=0, gamma=1, sft_weight=0):
    """Return each pair's loss by its paper's formula, given the results of ``reply_log_probs``."""
    beta = beta or (2 if loss == "simpo" else 0.1)
    gains = {"dpo": policy - start, "ipo": (policy - start) / lengths, "simpo": policy / lengths}[loss]
    margin = gains[:, 0] - gains[:, 1]
    chance = torch.sigmoid(beta * margin)
    losses = {
        "dpo": -(1 - label_smoothing) * chance.log() - label_smoothing * (1 - chance).log(),
        "ipo": (margin - 1 / (2 * beta)) ** 2,
        "simpo": -torch.sigmoid(beta * margin - gamma).log(),
    }
    return losses[loss] - sft_weight * policy[:, 0] / lengths[:, 0]


def row_gradients(module, batch):
    """Return each trained parameter's gradients, with shape ``(rows, out, in)``, by a backward pass for each row."""
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    parameters = list(trained.values())
    rows = [torch.autograd.grad(row_loss(module, batch, row), parameters) for row in range(len(batch["labels"]))]
    return {
        name: torch.stack([row[index].reshape(len(row[index]), -1) for row in rows]).cpu()
        for index, name in enumerate(trained)
    }


def token_factors(module, batch):
    """Return each LoRA matrix's Kronecker factors, ``(sum of d d^T, sum of a a^T)`` over all tokens of all rows.

    Here ``a`` is the layer's input and ``d`` is the gradient of its output.
    """
    layers = {
        f"{name}.weight": layer
        for name, layer in module.named_modules()
        if "lora_" in name and name.endswith(".default") and isinstance(layer, torch.nn.Linear)
    }
    seen = {name: [] for name in layers}

    def keep(calls):
        def hook(_layer, args, output):
            output.retain_grad()
            calls.append((args[0], output))

        return hook

    handles = [layer.register_forward_hook(keep(seen[name])) for name, layer in layers.items()]
    for row in range(len(batch["labels"])):
        row_loss(module, batch, row).backward()
    for handle in handles:
        handle.remove()
    module.zero_grad()
    factors = {}
    for name, calls in seen.items():
        inputs = torch.cat([inputs.detach().flatten(0, -2) for inputs, _ in calls]).double().cpu()
        deltas = torch.cat([output.grad.flatten(0, -2) for _, output in calls]).double().cpu()
        factors[name] = (deltas.T @ deltas, inputs.T @ inputs)
    return factors


def dense_inverse(gradients, estimator, damping=0.1, factors=None):
    """Return the estimator's inverse curvature for one block of ``d`` values, as a ``(d, d)`` float64 matrix."""
    blocks = gradients.double().cpu()
    x = blocks.flatten(1)
    n, d = x.shape
    identity = torch.eye(d, dtype=torch.float64)
    shift = damping * x.square().mean()
    if estimator == "dot":
        return identity
    if estimator == "datainf":
        return sum(torch.linalg.inv(torch.outer(row, row) + shift * identity) for row in x) / n
    if estimator in ("exact", "lissa"):
        return torch.linalg.inv(x.T @ x / n + shift * identity)
    outputs, inputs = factors or (sum(g @ g.T for g in blocks), sum(g.T @ g for g in blocks))
    basis = torch.kron(*(torch.linalg.eigh(side).eigenvectors.contiguous() for side in (outputs, inputs)))
    eigenvalues = (x @ basis).square().mean(0)
    return basis @ torch.diag(1 / (eigenvalues + damping * eigenvalues.mean())) @ basis.T


def scores(train, queries, estimator, normalize="none", damping=0.1, factors=None, sample=None):
    """Return the ``(queries, rows)`` influence scores, and the training rows' self-influence.

    ``train`` and ``queries`` are results of ``row_gradients``. The curvature is fitted on ``sample``, if given.
    """
    total = train_self = query_self = 0
    for name in train:
        block_factors = factors[name] if factors else None
        inverse = dense_inverse((sample or train)[name], estimator, damping, block_factors)
        x, q = (blocks[name].double().cpu().flatten(1) for blocks in (train, queries))
        total = total + q @ inverse @ x.T
        train_self = train_self + (x @ inverse @ x.T).diagonal()
        query_self = query_self + (q @ inverse @ q.T).diagonal()
    if normalize != "none":
        total = total / train_self.sqrt()
    if normalize == "cosine":
        total = total / query_self.sqrt()[:, None]
    return total, train_self


def assert_near(found, expected, tolerance=1e-4):
    """Assert that tensors, or dicts of them, are equal to within a share of the largest expected value."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_near(found[name], expected[name], tolerance)
        return
    found, expected = (torch.as_tensor(value).detach().double().cpu() for value in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def divergence(name, student, teacher, mix=None, temperature=1, detached=False):
    """Return a divergence at each position, by the textbook's formula in float64."""
    q, p = ((logits.double() / temperature).softmax(-1) for logits in (student, teacher))

    def kl(a, b):
        return (a * (a.log() - b.log())).sum(-1)

    return {
        "forward_kl": lambda: kl(p, q),
        "reverse_kl": lambda: kl(q, p),
        "symmetric_kl": lambda: (1 - mix) * kl(p, q) + mix * kl(q, p),
        "jsd": lambda: mix * kl(p, mix * p + (1 - mix) * q) + (1 - mix) * kl(q, mix * p + (1 - mix) * q),
        "tvd": lambda: (p - q).abs().sum(-1) / 2,
        "skew_kl": lambda: kl(p, mix * p + (1 - mix) * q),
        "skew_reverse_kl": lambda: kl(q, (1 - mix) * p + mix * (q.detach() if detached else q)),
    }[name]()
