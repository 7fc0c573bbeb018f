"""A model without weights, and short ways to load rows for it and to read them back."""

from itertools import groupby

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import LlamaConfig, PreTrainedTokenizerFast

from lightning_lora.core.data_settings import DataSettings, TextModel
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from tests.helpers import tiny


class StandIn(TextModel):
    """A model without weights, which has all that a datamodule reads from one."""

    def __init__(self, kind="causal", tokenizer=None, positions=2048, **settings):
        self.kind = kind
        self.tokenizer = tokenizer or tiny.tokenizer()
        self.config = LlamaConfig(max_position_embeddings=positions)
        self.data_settings = DataSettings(**settings)


def encoder_tokenizer(single="$A </s>", pair="$A </s> $B:1 </s>:1", **options):
    """Return a tokenizer with a token for each of the words a to h. It ends texts as T5's and BERT's do."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *"abcdefgh"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **options
    )


def load_data(train, model=None, **options):
    """Return the datamodule that suits the model, with its rows loaded. The default model is a causal ``StandIn``."""
    model = model or StandIn()
    data = (ClassificationDataModule if model.kind == "classifier" else PromptDataModule)(train, **options)
    data.load_for(model)
    return data


def row_fields(rows):
    """Return each row's text fields, as reports show them."""
    return [dict(rows.describe(row).fields) for row in rows.ids]


def mark_targets(rows, row=0):
    """Return a causal row's text as the model gets it, with its targets between « and »."""
    batch = rows.batch([row])
    tokens = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
    pieces = []
    for is_target, span in groupby(tokens, lambda pair: pair[0] == pair[1]):
        text = rows.tokenizer.decode([token for token, _ in span])
        pieces.append(f"«{text}»" if is_target else text)
    return "".join(pieces)


def conversation(*texts, system=None):
    """Return the texts as messages from the user and the assistant in turn, after any system message."""
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]
