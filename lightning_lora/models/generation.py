"""Continuing prompts of unequal lengths in a batch, without the model's own beams and penalties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.core.validation import require_between, require_positive


@dataclass(frozen=True)
class Decoding:
    """A ``temperature`` of 0 takes the likeliest token. No id reaches ``vocabulary``, though a head may be wider.

    ``after_token`` is called after each step. It may raise an exception to end generation.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    vocabulary: int | None = None
    keeps_stop: bool = False
    after_token: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        require_positive("max_new_tokens", self.max_new_tokens)
        require_between("temperature", self.temperature, 0, 100)
        require_between("top_p", self.top_p, 0, 1)


class _AfterToken(StoppingCriteria):
    """Calls a function after each step, and itself stops no row."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        self._function()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def continue_prompts(
    model: Any,
    prompts: Sequence[list[int]],
    stops: list[int],
    decoding: Decoding,
    in_step: DistributedContext = SINGLE_PROCESS,
) -> list[list[int]]:
    """Each prompt's new tokens, up to the first of ``stops``. ``in_step`` are the ranks that share a sharded model."""
    # Padding takes up positions, so only prompts with equal room left for an answer share a batch.
    limit, groups = max_tokens(model.config), dict[int, list[int]]()
    virtual = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    for index, prompt in enumerate(prompts):
        used = virtual + (1 if model.config.is_encoder_decoder else len(prompt))
        room = decoding.max_new_tokens if limit is None else min(decoding.max_new_tokens, limit - used)
        if prompt and room > 0:
            groups.setdefault(room, []).append(index)

    for _ in range(len(groups), max(in_step.all_gather_object(len(groups)))):
        _generate(model, [stops[:1]], stops, 1, decoding, in_step)
    answers: list[list[int]] = [[] for _ in prompts]
    for room, indices in groups.items():
        outputs = _generate(model, [prompts[index] for index in indices], stops, room, decoding, in_step)
        for index, tokens in zip(indices, outputs, strict=True):
            ends = (end + decoding.keeps_stop for end, token in enumerate(tokens) if token in stops)
            answers[index] = tokens[: next(ends, None)]
    return answers


@torch.no_grad()
def answered_batch(
    model: Any,
    prompts: Sequence[list[int]],
    stops: list[int],
    decoding: Decoding,
    in_step: DistributedContext = SINGLE_PROCESS,
) -> dict[str, torch.Tensor]:
    """A training batch of the prompts with their answers, and an end token where an answer has ended."""
    prompts = [prompt or stops[:1] for prompt in prompts]
    answers = continue_prompts(model, prompts, stops, decoding, in_step)
    inputs, labels = list(prompts), [[*answer, stops[0]][: decoding.max_new_tokens] for answer in answers]
    if not model.config.is_encoder_decoder:
        inputs = [prompt + answer for prompt, answer in zip(prompts, labels, strict=True)]
        labels = [[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in zip(prompts, labels, strict=True)]

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        cut = [torch.tensor(row[: max_tokens(model.config)]) for row in rows]
        return pad_sequence(cut, batch_first=True, padding_value=filler).to(model.device)

    mask = padded([[1] * len(row) for row in inputs], 0)
    return {"input_ids": padded(inputs, stops[0]), "attention_mask": mask, "labels": padded(labels, IGNORE_INDEX)}


def _generate(
    model: Any, prompts: list[list[int]], stops: list[int], room: int, decoding: Decoding, in_step: DistributedContext
) -> list[list[int]]:
    width, is_seq2seq = max(map(len, prompts)), model.config.is_encoder_decoder

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        padding = [[filler] * (width - len(row)) for row in rows]
        joined = [row + pad if is_seq2seq else pad + row for row, pad in zip(rows, padding, strict=True)]
        return torch.tensor(joined, device=model.device)

    sampling = {"temperature": float(decoding.temperature), "top_p": decoding.top_p, "top_k": 0}
    outputs = model.config.get_text_config().vocab_size
    settings = GenerationConfig(
        suppress_tokens=list(range(decoding.vocabulary or outputs, outputs)) or None,
        max_new_tokens=room,
        min_length=0,
        num_beams=1,
        num_return_sequences=1,
        no_repeat_ngram_size=0,
        repetition_penalty=1.0,
        do_sample=decoding.temperature > 0,
        eos_token_id=stops,
        pad_token_id=stops[0],
        **(sampling if decoding.temperature > 0 else {}),
    )
    output = model.generate(
        input_ids=padded(prompts, stops[0]),
        attention_mask=padded([[1] * len(prompt) for prompt in prompts], 0),
        generation_config=settings,
        stopping_criteria=StoppingCriteriaList([_AfterToken(decoding.after_token)] if decoding.after_token else []),
        synced_gpus=in_step.world_size > 1,
    )
    return output[:, 1 if is_seq2seq else width :].tolist()
