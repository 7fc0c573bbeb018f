"""Tiny random models, a tokenizer and rows, built on the spot."""

import json
import random
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer, seed_everything
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from lightning_lora import LoRACausalLM, LoRAClassifier, LoRASeq2SeqLM
from lightning_lora.datamodules import ClassificationDataModule, PromptDataModule
from lightning_lora.gradients.collection import Features

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = _SIZES | {"num_key_value_heads": 1}
ARCHITECTURES = {
    "llama": _LLAMA,
    "gpt_neox": _SIZES,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "opt": {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "init_std": 0.2},
    "gemma2": _LLAMA | {"head_dim": 8, "final_logit_softcapping": 0.5},
    "cohere": _LLAMA | {"logit_scale": 0.25},
    "granite": _LLAMA | {"logits_scaling": 4.0},
}
_BART = {"d_model": 16, "init_std": 0.2, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}
SEQ2SEQ = {
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "bart": _BART,
    "mbart": _BART,
    "m2m_100": _BART,
}
# BERT is saved with a pooler, and the others as masked language models, which have none.
ENCODERS = {"bert": _SIZES, "roberta": _SIZES, "distilbert": {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}}


class ModelKind(NamedTuple):
    """A kind of model, and the classes that go with it.

    Attributes:
        preset: The name of its ``--config`` preset.
        base: The architecture of its base model. In the ``kind`` fixture, this is a saved model's folder.
        module: Its LightningModule class.
        data: A function that makes its datamodule from ``records``.
        auto_class: The transformers class that loads its base model.
    """

    preset: str
    base: str
    module: Any
    data: Any
    auto_class: Any


classification_data = partial(ClassificationDataModule, text_column="prompt", label_column="kind")
KINDS = {
    "causal": ModelKind("finetune", "llama", LoRACausalLM, PromptDataModule, AutoModelForCausalLM),
    "seq2seq": ModelKind("seq2seq", "t5", LoRASeq2SeqLM, PromptDataModule, AutoModelForSeq2SeqLM),
    "classifier": ModelKind(
        "classify", "bert", LoRAClassifier, classification_data, AutoModelForSequenceClassification
    ),
}


def tokenizer(chat_template=None, adds_start=False):
    """Return a byte-level tokenizer with one merge, of a space and ``y``. Its padding token is its end token."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "y")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|start|>", "<|turn|>"])
    if adds_start:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def save_model(folder, architecture="llama", dtype=torch.float32, loader=None, words=None, **settings):
    """Save a tiny model with random weights and its tokenizer, and return the folder as a string.

    Args:
        folder: Where to save them.
        architecture: The model type, as transformers names it.
        dtype: The type of the saved weights.
        loader: The ``AutoModel`` class that builds the model. By default it follows from the architecture.
        words: The tokenizer, by default ``tokenizer()``.
        **settings: Entries of the model's config that replace the tiny defaults.
    """
    words = words or tokenizer()
    tokens = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    if architecture in SEQ2SEQ | ENCODERS:
        words.pad_token = "<|start|>"
        tokens |= {"pad_token_id": words.pad_token_id, "decoder_start_token_id": words.bos_token_id}
    # These two architectures count positions from their padding id.
    positions = 400 if architecture in ("roberta", "m2m_100") else 128
    defaults = {"max_position_embeddings": positions, "initializer_range": 0.2}
    sizes = (ARCHITECTURES | SEQ2SEQ | ENCODERS).get(architecture, {})
    config = AutoConfig.for_model(architecture, vocab_size=len(words), **tokens, **(defaults | sizes | settings))

    torch.manual_seed(0)
    model = (loader or _auto_class(architecture)).from_config(config)
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def _auto_class(architecture):
    if architecture in SEQ2SEQ:
        return AutoModelForSeq2SeqLM
    if architecture == "bert":
        return AutoModel
    if architecture in ENCODERS:
        return AutoModelForMaskedLM
    return AutoModelForCausalLM


def records(count, seed=0):
    """Return rows of unequal lengths. Each has a ``prompt``, a ``response`` and a ``kind``, which is a, b or c."""
    draw = random.Random(seed)
    groups = [draw.choice("abc") for _ in range(count)]
    return [
        {
            "prompt": "".join(draw.choices("klmnop ", k=draw.randint(1, 9))) + "?",
            "response": group * draw.randint(1, 6),
            "kind": group,
        }
        for group in groups
    ]


def pairs(count, seed=0):
    """Return pairs of unequal lengths. A chosen reply is made of the words a to c, and a rejected one of v to x."""
    draw = random.Random(seed)
    return [
        {
            "prompt": "".join(draw.choices("klmnop ", k=draw.randint(3, 12))) + "?",
            "chosen": " ".join(draw.choices("abc", k=draw.randint(3, 6))),
            "rejected": " ".join(draw.choices("vwx", k=draw.randint(3, 6))),
        }
        for _ in range(count)
    ]


def graded_pairs(count):
    """Return pairs whose preference is more or less clear, as in real data. Each reply has up to 12 random words."""
    draw = random.Random(0)
    graded = []
    for pair in pairs(count):
        filler = [" ".join(draw.choices("defghij", k=length)) for length in [draw.randint(0, 12)] * 2]
        graded.append(pair | {name: f"{pair[name]} {filler.pop()}".strip() for name in ("chosen", "rejected")})
    return graded


def write_jsonl(path, rows):
    """Write the rows to a JSONL file, and return its path as a string."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def module(base, lora=None, cls=LoRACausalLM, **options):
    """Return a module with a rank-3 adapter. Both LoRA matrices start random, so that each has a gradient."""
    seed_everything(0, verbose=False)
    return cls(base, lora={"r": 3, "init_lora_weights": False} | (lora or {}), **options)


def built_module(base, lora=None, **options):
    """Return ``module(...)`` with its model built, on ``DEVICE`` and in evaluation mode."""
    model = module(base, lora, **options)
    model.configure_model()
    return model.to(DEVICE).eval()


def module_and_batch(data, base, lora=None, **options):
    """Return a built module, and the batch of the first five rows that ``data`` makes for it."""
    model = module(base, lora, **options)
    data.load_for(model)
    model.configure_model()
    return model.to(DEVICE).eval(), on_device(data.rows("train").batch(range(5)))


def load_rows(path, **options):
    """Return the tokenised training rows that a ``PromptDataModule`` makes of a file or of records."""
    data = PromptDataModule(path, **({"tokenizer": tokenizer()} | options))
    data.setup()
    return data.rows("train")


def on_device(batch):
    """Return the batch on ``DEVICE``."""
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def trainer(folder, **options):
    """Return a quiet Trainer of one epoch on one device, which has no logger and saves no checkpoints."""
    defaults = {
        "default_root_dir": folder,
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**(defaults | options))


def trained_weights(model):
    """Return CPU copies of the trainable parameters, by name."""
    return {name: value.detach().cpu().clone() for name, value in model.named_parameters() if value.requires_grad}


def record_passes(monkeypatch):
    """Return a list that will get the description and the number of rows of each pass over rows."""
    passes = []
    batches = Features.batches

    def recording_batches(self, rows, ids, description, *others):
        passes.append((description, len(ids)))
        return batches(self, rows, ids, description, *others)

    monkeypatch.setattr(Features, "batches", recording_batches)
    return passes
