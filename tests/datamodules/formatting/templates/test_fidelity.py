"""What a template or a tokenizer loses is kept or counted, and a very long row keeps the tokens that it would have."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_lora.datamodules import DistillationDataModule
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.datamodules.tokenization.encoders import clipping
from lightning_lora.errors import InputWarning
from tests.helpers import chat_templates, tiny
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets

pytestmark = pytest.mark.filterwarnings("ignore::lightning_lora.errors.InputWarning")


def lossy_tokenizer():
    """It knows a few letters, lowers their case, writes a raised digit as a plain one, and has no newline."""
    vocabulary = {piece: index for index, piece in enumerate(["</s>", "<unk>", *"▁abx2"])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def notes(record, model):
    warnings = [summary.warning for summary in load_data([record], model).rows("train").warnings]
    return [(warning.text.removesuffix(" of {}"), "".join(warning.samples), warning.is_minor) for warning in warnings]


@pytest.mark.parametrize(
    ("prompt", "response", "expected"),
    [
        ("a b", "b", []),
        ("a 早上", "b", [("the tokenizer has no token for part of the input", "早上", False)]),
        ("a", "b{", [("the tokenizer has no token for part of the response", "{", False)]),
        ("x²", "b", [("the tokenizer drops or changes characters in the input", "²", False)]),
        ("a", "A\nb", [("the tokenizer drops or changes characters in the response", "\nA", False)]),
        ("A\nb", "b", [("the tokenizer changes case, accents or white space in the input", "", True)]),
    ],
)
@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_what_a_tokenizer_loses_is_shown(kind, prompt, response, expected):
    assert notes({"prompt": prompt, "response": response}, StandIn(kind, lossy_tokenizer())) == expected


def test_so_it_is_for_classifiers_plain_texts_and_generation():
    classifier = StandIn("classifier", lossy_tokenizer(), labels=["早", "上"])
    assert notes({"text": "a", "text_pair": "好", "label": "早"}, classifier)[0][1] == "好"
    assert notes({"text": "a好"}, StandIn("causal", lossy_tokenizer()))[0][1] == "好"
    with pytest.warns(InputWarning, match=r"In generation, the tokenizer has no token .*\('好'\)"):
        make_prompter(lossy_tokenizer(), None, "seq2seq").prompt_ids("a好")


@pytest.mark.parametrize(
    ("change", "messages", "what"),
    [
        ("m.content | trim", conversation("q", "    return x"), "response"),
        ("m.content | replace('/x', '')", conversation("q /x r", "a"), "prompt"),
        ("m.content", [{"role": "user", "content": "q", "name": "Ada"}, conversation("q", "a")[1]], "speakers' names"),
    ],
)
def test_what_a_template_loses_is_counted(change, messages, what):
    model = StandIn(tokenizer=tiny.tokenizer(tiny.CHATML.replace("m.content", change)))
    assert notes({"messages": messages}, model) == [(f"the template left out or changed part of the {what}", "", False)]


def test_a_later_system_turn_is_kept():
    messages = [*conversation("a", "b"), *conversation("c", "d", system="s")]
    model = StandIn(tokenizer=chat_templates.tokenizer("no system turn and no tools"))
    assert mark_targets(load_data([{"messages": messages}], model).rows("train")).endswith(
        "[INST] s\n\nc [/INST]« d</s>»"
    )


def long_text(seed, words=3000):
    return " ".join(random.Random(seed).choices(["yes", "blue", "早", "\n\n", "a</s>b"], k=words)) + "."


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("causal", {"prompt": "q", "response": long_text(0)}),
        ("causal", {"prompt": "q", "response": f"<think>{long_text(0)}</think>{long_text(1)}"}),
        ("causal", {"text": long_text(0)}),
        ("causal", {"messages": conversation(*(long_text(seed, 8) for seed in range(60)))}),
        ("student", {"prompt": long_text(0), "response": long_text(1)}),
        ("student", {"messages": conversation(*(long_text(seed, 8) for seed in range(60)))}),
        ("seq2seq", {"prompt": long_text(0), "response": long_text(1)}),
        ("classifier", {"text": long_text(0), "text_pair": "a", "label": "x"}),
    ],
)
def test_clipping_changes_no_token_and_bounds_what_is_tokenised(monkeypatch, tmp_path, kind, record):
    def tokens(short_characters):
        monkeypatch.setenv("LIGHTNING_LORA_CACHE", str(tmp_path / str(short_characters)))
        monkeypatch.setattr(clipping, "_SHORT_CHARACTERS", short_characters)
        tokenizer = chat_templates.tokenizer("opens its own reasoning")
        model = StandIn(
            kind.replace("student", "causal"), tokenizer, labels=["x", "y"] if kind == "classifier" else None
        )
        lengths, call = [], type(tokenizer).__call__

        def measured(self, text=None, *args, **options):
            lengths.extend(map(len, text or options["text_target"]))
            return call(self, text, *args, **options)

        with monkeypatch.context() as patch:
            # A subclass that overrides `__call__` gets every text, since its backend is never called directly.
            patch.setattr(tokenizer, "__class__", type("Measured", (type(tokenizer),), {"__call__": measured}))
            if kind == "student":
                (data := DistillationDataModule([record], max_length=80)).load_for(model)
            else:
                data = load_data([record], model, max_length=80)
        return repr(data.rows("train").tokens[0]), max(lengths)

    (whole, most), (clipped, fewer) = tokens(10**9), tokens(0)
    assert clipped == whole
    assert fewer < 0.8 * most
