"""Tokens that the base model has never seen."""

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from lightning_lora.errors import InputError


def added_tokens(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[int]:
    """The ids that the model has no embedding for. They have to be tokens that were added to its own tokenizer."""
    size = config.get_text_config().vocab_size
    beyond = list(range(size, len(tokenizer)))
    if not set(beyond) <= tokenizer.added_tokens_decoder.keys():
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has {size:,} "
            "embeddings. Use the model's own tokenizer in data.tokenizer; tokens may be added to it."
        )
    return beyond


def token_layers(base: PreTrainedModel, tokens: list[int], trained_whole: list[str]) -> dict[str, list[int]]:
    """peft's ``trainable_token_indices`` that trains these tokens as inputs and as outputs."""
    layers = [base.get_input_embeddings()]
    if (head := base.get_output_embeddings()) is not None and head.weight is not layers[0].weight:
        layers.append(head)
    paths = [path for path, module in base.named_modules() if module in layers]
    return {path: tokens for path in paths if tokens and path.rpartition(".")[2] not in trained_whole}
