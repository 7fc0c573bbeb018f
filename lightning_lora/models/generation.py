"""Generating answers to a batch of prompts of unequal lengths, without the model's own generation settings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from lightning_lora.core.data_settings import max_tokens
from lightning_lora.core.distributed import SINGLE_PROCESS, DistributedContext
from lightning_lora.core.patching import set_temporarily
from lightning_lora.core.rows import IGNORE_INDEX
from lightning_lora.core.validation import require_between, require_positive
from lightning_lora.models.padding import pad_rows


@dataclass(frozen=True)
class Decoding:
    """The options of generation.

    Attributes:
        max_new_tokens: The most tokens in an answer.
        temperature: The sampling temperature. 0 always takes the likeliest token.
        top_p: When sampling, only the likeliest tokens that add up to this probability are kept.
        vocabulary: If set, only ids below this number are generated. An output head may be padded beyond that.
        keeps_stop: Whether an answer includes the token that ended it.
        after_token: A function to call after each step. It may raise an exception to end generation.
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
    """A stopping criterion that stops no row, and only calls a function after each step."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._function()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def end_tokens(model: Any) -> list[int]:
    """Return the ids at which the model's generation config ends a text."""
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def continue_prompts(
    model: Any,
    prompts: Sequence[list[int]],
    stops: list[int],
    decoding: Decoding,
    shard_ranks: DistributedContext = SINGLE_PROCESS,
) -> list[list[int]]:
    """Return the new tokens for each prompt. An empty prompt, or one that fills the model's context, gets none.

    Args:
        model: A causal or sequence-to-sequence model, with or without a peft adapter.
        prompts: The token ids of each prompt, without padding.
        stops: The ids that end an answer.
        decoding: The options of generation.
        shard_ranks: The ranks over which the model is sharded. They all have to call this function together.
    """
    groups = _group_by_answer_length(model, prompts, decoding.max_new_tokens)
    # Each call to a sharded model is a collective, so a rank with fewer groups makes up for them with dummy calls.
    for _ in range(len(groups), max(shard_ranks.all_gather_object(len(groups)))):
        _generate(model, [stops[:1]], stops, 1, decoding, shard_ranks)

    answers: list[list[int]] = [[] for _ in prompts]
    for max_new_tokens, indices in groups.items():
        outputs = _generate(model, [prompts[index] for index in indices], stops, max_new_tokens, decoding, shard_ranks)
        for index, tokens in zip(indices, outputs, strict=True):
            answers[index] = _cut_at_stop(tokens, stops, decoding.keeps_stop)
    return answers


@torch.no_grad()
def generate_training_batch(
    model: Any,
    prompts: Sequence[list[int]],
    stops: list[int],
    decoding: Decoding,
    shard_ranks: DistributedContext = SINGLE_PROCESS,
) -> dict[str, Tensor]:
    """Return a training batch whose targets are the model's own answers, each with an end token if it reached one.

    The arguments are those of :func:`continue_prompts`.
    """
    prompts = [prompt or stops[:1] for prompt in prompts]  # An end token stands in for an empty prompt.
    answers = continue_prompts(model, prompts, stops, decoding, shard_ranks)
    # An answer that ran into the limit loses the appended end token again.
    answers = [[*answer, stops[0]][: decoding.max_new_tokens] for answer in answers]
    if model.config.is_encoder_decoder:
        inputs = list(prompts)
        labels = answers
    else:
        inputs = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        labels = [[IGNORE_INDEX] * len(prompt) + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = {
        "input_ids": pad_rows(inputs, stops[0]),
        "attention_mask": pad_rows([[1] * len(row) for row in inputs], 0),
        "labels": pad_rows(labels, IGNORE_INDEX),
    }
    limit = max_tokens(model.config)
    return {name: tensor[:, :limit].contiguous().to(model.device) for name, tensor in batch.items()}


def _group_by_answer_length(model: Any, prompts: Sequence[list[int]], max_new_tokens: int) -> dict[int, list[int]]:
    """Return the indices of the prompts, grouped by the most new tokens that fit after them.

    Padding takes up positions too, so only the prompts of one group can share a batch.
    """
    limit = max_tokens(model.config)
    virtual_tokens = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    groups: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        # Prompt tuning's virtual tokens take up positions. A separate decoder starts from one token, not the prompt.
        used = virtual_tokens + (1 if model.config.is_encoder_decoder else len(prompt))
        available = max_new_tokens if limit is None else min(max_new_tokens, limit - used)
        if prompt and available > 0:
            groups.setdefault(available, []).append(index)
    return groups


def _cut_at_stop(tokens: list[int], stops: list[int], keeps_stop: bool) -> list[int]:
    for index, token in enumerate(tokens):
        if token in stops:
            return tokens[: index + 1 if keeps_stop else index]
    return tokens


def _generate(
    model: Any,
    prompts: list[list[int]],
    stops: list[int],
    max_new_tokens: int,
    decoding: Decoding,
    shard_ranks: DistributedContext,
) -> list[list[int]]:
    """Call the model's ``generate`` once, and return each row's new tokens with their padding."""
    is_sampling = decoding.temperature > 0
    sampling = {"temperature": float(decoding.temperature), "top_p": decoding.top_p, "top_k": 0} if is_sampling else {}
    head_width = model.config.get_text_config().vocab_size
    ids_beyond_vocabulary = list(range(decoding.vocabulary or head_width, head_width))
    settings = GenerationConfig(
        suppress_tokens=ids_beyond_vocabulary or None,
        max_new_tokens=max_new_tokens,
        use_cache=True,
        do_sample=is_sampling,
        eos_token_id=stops,
        pad_token_id=stops[0],
        **sampling,
    )
    is_seq2seq = model.config.is_encoder_decoder
    side = "right" if is_seq2seq else "left"
    input_ids = pad_rows(prompts, stops[0], side).to(model.device)
    with _without_own_settings(model), _contiguous_head_inputs(model):
        output = model.generate(
            input_ids=input_ids,
            attention_mask=pad_rows([[1] * len(prompt) for prompt in prompts], 0, side).to(model.device),
            generation_config=settings,
            stopping_criteria=StoppingCriteriaList([_AfterToken(decoding.after_token)] if decoding.after_token else []),
            synced_gpus=shard_ranks.world_size > 1,
        )
    first_new = 1 if is_seq2seq else input_ids.shape[1]  # The output begins with a start token, or with the prompt.
    return output[:, first_new:].tolist()


@contextmanager
def _without_own_settings(model: Any) -> Iterator[None]:
    """Hide the model's generation config, from which transformers would fill in every setting that a call leaves out.

    Only the tokens that begin a decoder's output are kept, which in a translation model choose the language.
    """
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    names = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id") if base.config.is_encoder_decoder else ()
    starts = {name: getattr(base.generation_config, name, None) for name in names}
    with ExitStack() as changes:
        set_temporarily(changes, base, "generation_config", GenerationConfig(**starts))
        yield


@contextmanager
def _contiguous_head_inputs(model: Any) -> Iterator[None]:
    """Make the output head's input contiguous within the block.

    The prompts' last positions reach the head as a slice, for which PyTorch would read a frozen weight once per row.
    """
    head = model.get_output_embeddings()
    if head is None:
        yield
        return
    with head.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:])):
        yield
