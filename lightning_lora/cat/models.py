"""The Compress and Attend Transformer (CAT) and its dense baseline, in the form that transformers and peft take.

Importing this module registers both with transformers' Auto classes. :mod:`lightning_lora.cat` explains *chunks* and
*summaries*, and :mod:`lightning_lora.cat.layout` explains *slots*, *prefixes* and *markers*.
"""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from lightning_lora.cat.blocks import causal_attention
from lightning_lora.cat.cache import Cache, CompressedCache, DenseCache
from lightning_lora.cat.compressor import Compressor
from lightning_lora.cat.config import CATConfig, DenseConfig
from lightning_lora.cat.decoder import ChunkDecoder, Decoder
from lightning_lora.cat.generation import generate_continuations
from lightning_lora.core.text import listing
from lightning_lora.core.validation import require_positive
from lightning_lora.errors import InputError

_UNSUPPORTED_OPTIONS = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "typical_p": 1,
}
"""The options of transformers' ``generate`` that these models lack, each with the value that switches it off."""


class ScratchModel(PreTrainedModel, GenerationMixin):
    """The base of the CAT and the dense model, with transformers' interface for the forward pass and generation.

    Attributes:
        is_compiled: Whether passes in training mode go through ``torch.compile``.
    """

    config: Any
    decoder: Any
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    is_compiled = False

    @abstractmethod
    def new_cache(self, tokens: int, chunk_size: int | None = None) -> Cache:
        """Return an empty key-value cache with room for this number of tokens."""

    @abstractmethod
    def _outputs(self, ids: Tensor, chunk_size: int | None, is_compiled: bool) -> Tensor:
        """Return the last block's output at the slots that predict the next tokens, ``(rows, tokens, width)``."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        chunk_size: int | None = None,
        **_options: Any,
    ) -> CausalLMOutput:
        """Return the logits of right-padded rows, and their mean loss if ``labels`` are given."""
        self._require_room(input_ids.shape[1])
        if attention_mask is not None and (attention_mask[:, 1:] > attention_mask[:, :-1]).any():
            raise InputError("A row is padded on the left, which would move its tokens. Pad on the right.")
        logits = self.decoder.logits(self._outputs(input_ids, chunk_size, self.is_compiled and self.training))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutput(loss, logits)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        chunk_size: int | None = None,
        synced_gpus: bool = False,
        stopping_criteria: StoppingCriteriaList | None = None,
        **options: Any,
    ) -> Tensor:
        """Return ``input_ids`` followed by greedy or sampled new tokens.

        The length, the end tokens, the temperature, top-k and top-p are set by transformers' options.
        """
        settings: Any = copy.deepcopy(generation_config or self.generation_config)
        unknown = settings.update(**options)
        unsupported = [name for name, off in _UNSUPPORTED_OPTIONS.items() if getattr(settings, name) not in (None, off)]
        if refused := [*unknown, *unsupported]:
            raise InputError(f"generate was given {listing(refused)}, which this model does not have. Leave that out.")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        prompts = [row[is_real] for row, is_real in zip(input_ids, mask.bool(), strict=True)]
        longest = max(map(len, prompts))
        count = settings.max_new_tokens or (settings.max_length or self.config.context) - longest
        require_positive("The number of new tokens", count)
        self._require_room(longest + count - 1)  # The last new token is never read as an input.
        ends = settings.eos_token_id
        stops = [ends] if isinstance(ends, int) else list(ends or ())
        cache = partial(self.new_cache, chunk_size=chunk_size)
        answers = generate_continuations(
            cache, prompts, count, partial(_choose_tokens, settings), stops, stopping_criteria
        )
        padding = next((token for token in (settings.pad_token_id, *stops) if token is not None), 0)
        return torch.cat([input_ids, pad_sequence(answers, batch_first=True, padding_value=padding)], 1)

    def parameter_counts(self) -> dict[str, int]:
        """Return the number of parameters in each component, such as ``decoder.blocks``, and the ``total``."""
        counts: Counter[str] = Counter()
        for name, parameter in self.named_parameters():
            counts[".".join(name.split(".")[:2])] += parameter.numel()
        return {**counts, "total": counts.total()}

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.token_embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.decoder.head

    def resize_token_embeddings(self, *_arguments: Any, **_options: Any) -> Any:
        raise InputError("data.tokenizer has added tokens, which a CAT or its dense baseline cannot take. Unset it.")

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing: the layers initialise themselves, by the size of their stack."""

    def _require_room(self, tokens: int) -> None:
        if tokens > self.config.context:
            raise InputError(f"The input has {tokens:,} tokens, and model.context is {self.config.context:,}. Cut it.")


class DenseForCausalLM(ScratchModel):
    """An ordinary causal transformer, as the baseline for a CAT."""

    config_class = DenseConfig

    def __init__(self, config: DenseConfig) -> None:
        super().__init__(config)
        self.decoder = Decoder(config.decoder_shape, config.vocab_size)
        self.post_init()

    def new_cache(self, tokens: int, chunk_size: int | None = None) -> Cache:
        return DenseCache(self.decoder, tokens)

    def _outputs(self, ids: Tensor, chunk_size: int | None, is_compiled: bool) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self.decoder.apply_blocks(self.decoder.token_embedding(ids), positions, causal_attention, is_compiled)


class CATForCausalLM(ScratchModel):
    """A decoder that attends to the tokens of its own chunk, and to a compressor's summary of each earlier chunk."""

    config_class = CATConfig

    def __init__(self, config: CATConfig) -> None:
        super().__init__(config)
        vocabulary = config.vocab_size
        largest = max(config.chunk_sizes)
        is_fixed = config.fixed_size
        self.compressor = Compressor(
            config.compressor_shape, vocabulary, config.context, largest, config.width, is_fixed
        )
        self.decoder = ChunkDecoder(config.decoder_shape, vocabulary, largest, is_fixed)
        self.post_init()

    def new_cache(self, tokens: int, chunk_size: int | None = None) -> Cache:
        layout = self.config.layout(chunk_size)
        return CompressedCache(self.compressor, self.decoder, layout, tokens, self.config.is_improved)

    def token_masks(self, mask: Tensor) -> list[Tensor]:
        """Return the padding masks of the decoder's layers, the compressor's layers and the head.

        ``mask`` is the padding mask of the tokens, ``(rows, tokens)``. The three parts see sequences of different
        lengths, and each layer takes the masks of its own length.
        """
        layout = self.config.layout()
        # The batch's padded length goes last, so that it is converted together with the rows' own lengths.
        lengths = torch.cat([mask.sum(1), mask.new_tensor([mask.shape[1]])])
        decoder_lengths = layout.slots(lengths)
        compressor_lengths = (lengths // layout.chunk_size).clamp(min=1) * layout.stride
        decoder_mask, compressor_mask = (
            torch.arange(int(converted[-1]), device=mask.device) < converted[:-1, None]
            for converted in (decoder_lengths, compressor_lengths)
        )
        if compressor_mask.shape == mask.shape:  # The head's mask would be applied to the compressor's layers too.
            return [decoder_mask, compressor_mask]
        return [decoder_mask, compressor_mask, mask]

    def shares_by_token(self, shares: Mapping[int, Tensor], tokens: int) -> dict[int, Tensor]:
        """Attribute values at the layers' positions to the row's tokens.

        A marker's value goes to the token whose successor it helps to predict. In the compressor, it goes to the first
        token of its chunk.

        Args:
            shares: A value for each position of the sequences that the layers process, keyed by the sequence's length.
            tokens: The number of tokens in the row.

        Returns:
            A value for each token, under the key ``tokens``.
        """
        layout = self.config.layout()
        size = layout.chunk_size
        readout = layout.readout(tokens, torch.device("cpu"))  # For each token, the slot that predicts the next.
        # For each position of the compressor and of the decoder, find the token that gets its value.
        compressor_slots = torch.arange(max(1, tokens // size) * layout.stride)  # A chunk takes `stride` slots.
        chunk_starts = compressor_slots // layout.stride * size
        offsets_in_chunk = (compressor_slots % layout.stride - layout.markers).clamp(min=0)
        compressor_tokens = (chunk_starts + offsets_in_chunk).clamp(max=tokens - 1)
        decoder_tokens = torch.searchsorted(readout, torch.arange(int(readout[-1]) + 1))
        by_length = {len(owners): owners for owners in (torch.arange(tokens), compressor_tokens, decoder_tokens)}
        totals = torch.zeros(tokens)
        for length, owners in by_length.items():
            totals.index_add_(0, owners, shares.get(length, torch.zeros(length)).float())
        return {tokens: totals}

    def _outputs(self, ids: Tensor, chunk_size: int | None, is_compiled: bool) -> Tensor:
        layout = self.config.layout(chunk_size)
        rows, tokens = ids.shape
        size = layout.chunk_size
        whole_chunks = tokens // size
        # One more chunk always follows the whole ones, with any tokens that are left and then padding.
        chunks = pad(ids, (0, size - tokens % size)).unflatten(1, (-1, size))
        # At least one chunk is compressed, so that every parameter takes part, as DDP demands.
        projection = self.compressor.projection_for(size, self.config.is_improved)
        summaries = self.compressor(chunks[:, : max(whole_chunks, 1)], projection, is_compiled=is_compiled)
        prefixes = torch.cat([self.decoder.first_prefix(rows, size), summaries[:, :whole_chunks]], 1)
        slots = int(layout.slots(torch.tensor(tokens)))
        embedded = self.decoder.token_embedding(chunks)
        previous = None
        if self.config.is_improved:  # Each block gets the last token of the block before it, and the first gets zeros.
            previous = pad(embedded[:, :-1, -1:], (0, 0, 0, 0, 1, 0))
        x = self.decoder.join_block(prefixes[:, :, None], embedded, previous).flatten(1, 2)[:, :slots]
        x = self.decoder.apply_blocks(x, layout.positions(slots, ids.device), layout.attend, is_compiled)
        return x.index_select(1, layout.readout(tokens, ids.device))


def _choose_tokens(settings: Any, logits: Tensor) -> Tensor:
    """Return the next token of each row, greedy or sampled as the generation ``settings`` say."""
    logits = logits.float()
    if settings.suppress_tokens:
        logits[:, settings.suppress_tokens] = -torch.inf
    if not settings.do_sample:
        return logits.argmax(1)
    logits = logits / (settings.temperature or 1)
    no_ids = logits.new_empty(0).long()  # The warpers take the ids so far, and do not read them.
    if settings.top_k:
        logits = transformers.TopKLogitsWarper(settings.top_k)(no_ids, logits)
    if settings.top_p is not None and settings.top_p < 1:
        logits = transformers.TopPLogitsWarper(settings.top_p)(no_ids, logits)
    return logits.softmax(1).multinomial(1)[:, 0]


for _config, _model in ((DenseConfig, DenseForCausalLM), (CATConfig, CATForCausalLM)):
    transformers.AutoConfig.register(_config.model_type, _config, exist_ok=True)
    transformers.AutoModelForCausalLM.register(_config, _model, exist_ok=True)
