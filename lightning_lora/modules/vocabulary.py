"""Tokens that the base model has never seen."""

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.errors import InputError


def added_tokens(tokenizer: PreTrainedTokenizerBase, own: int | None, config: PreTrainedConfig) -> list[int]:
    """The ids that were added after the model's ``own`` so many tokens. Some may have spare embeddings waiting."""
    size, added = config.get_text_config().vocab_size, tokenizer.added_tokens_decoder
    known = size if own is None else own
    if any(token not in added for token in range(max(size, known), len(tokenizer))):
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has {size:,} "
            "embeddings. Use the model's own tokenizer in data.tokenizer; tokens may be added to it."
        )
    return sorted(token for token in added if token >= known)


def token_layers(base: PreTrainedModel, tokens: list[int], trained_whole: list[str]) -> dict[str, list[int]]:
    """peft's ``trainable_token_indices`` that trains these tokens as inputs and as outputs."""
    layers = [base.get_input_embeddings()]
    if (head := base.get_output_embeddings()) is not None and head.weight is not layers[0].weight:
        layers.append(head)
    paths = [path for path, module in base.named_modules() if module in layers]
    return {path: tokens for path in paths if tokens and path.rpartition(".")[2] not in trained_whole}
