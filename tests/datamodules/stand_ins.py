"""A model without weights, and short ways to load rows for it and to read them back."""

from itertools import groupby

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import LlamaConfig, PreTrainedTokenizerFast

from lightning_lora.core.data_settings import DataSettings, TextModel
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from tests.helpers import tiny


class StandIn(TextModel):
    def __init__(self, kind="causal", tokenizer=None, positions=2048, **settings):
        self.kind, self.tokenizer = kind, tokenizer or tiny.tokenizer()
        self.config, self.data_settings = LlamaConfig(max_position_embeddings=positions), DataSettings(**settings)


def encoder_tokenizer(single="$A </s>", pair="$A </s> $B:1 </s>:1", **options):
    """A token for each of the words a to h. It ends texts as T5's and BERT's do."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *"abcdefgh"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **options
    )


def loaded(train, model=None, **options):
    model = model or StandIn()
    data = (ClassificationDataModule if model.kind == "classifier" else PromptDataModule)(train, **options)
    data.load_for(model)
    return data


def fields(rows):
    return [dict(rows.describe(row).fields) for row in rows.ids]


def marked(rows, row=0):
    """A causal row as the model gets it, with its targets between « and »."""
    batch = rows.batch([row])
    tokens = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
    runs = groupby(tokens, lambda token: token[0] == token[1])
    texts = ((rows.tokenizer.decode([token for token, _ in run]), is_target) for is_target, run in runs)
    return "".join(f"«{text}»" if is_target else text for text, is_target in texts)


def turns(*texts, system=None):
    """The user's and the assistant's in turn."""
    said = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    return said if system is None else [{"role": "system", "content": system}, *said]
