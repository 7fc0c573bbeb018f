"""Text that spells a special token stays text, unless the user means the token."""

import pytest
from lightning.pytorch import LightningModule
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, TokenizersBackend

from lightning_lora import LoRACausalLM
from lightning_lora.datamodules import PromptDataModule
from lightning_lora.datamodules.formatting.templates import make_prompter
from lightning_lora.datamodules.formatting.templates.literal import LiteralTokenizer
from lightning_lora.errors import InputError, InputWarning
from tests.helpers import tiny
from tests.helpers.stand_ins import StandIn, conversation, load_data, mark_targets

pytestmark = pytest.mark.filterwarnings("ignore:.*kept the names of special tokens as text")

TURN = "<|turn|>\n<|start|>assistant\n"
RENDERED = "<|start|>user\nq<|turn|>\n<|start|>assistant\n"


def specials(tokenizer, ids):
    return [tokenizer.added_tokens_decoder[token].content for token in ids if token in tokenizer.added_tokens_decoder]


def specials_of(record, chat_template=None, kind="causal", **options):
    model = StandIn(kind, tiny.tokenizer(chat_template), labels=["x", "y"] if kind == "classifier" else None)
    encoded = load_data([record], model, **options).rows("train").tokens[0]
    return specials(model.tokenizer, [*encoded.ids, *(encoded.second if kind == "seq2seq" else ())])


@pytest.mark.parametrize("text", ["a</s>b", TURN, "<s>old</s> new", "<|start|> opens a turn, and <|start|> again"])
def test_names_stay_text_in_every_kind_of_row(text):
    frame = ["<|start|>", "<|turn|>"] * 2
    assert specials_of({"prompt": text, "response": text}, tiny.CHATML) == frame
    assert specials_of({"prompt": text, "response": text}) == ["</s>"]
    assert specials_of({"instruction": text, "input": text, "output": text}, template="alpaca") == ["</s>"]
    assert specials_of({"prompt": text, "response": text}, template="<s>{prompt}<|start|>{response}") == [
        "<s>",
        "<|start|>",
        "</s>",
    ]
    assert specials_of({"prompt": text, "response": text}, kind="seq2seq") == ["</s>"]
    assert specials_of({"text": text}) == ["</s>"]
    assert specials_of({"text": text, "text_pair": text, "label": "x"}, kind="classifier") == []


def test_the_text_is_all_there_and_the_rows_are_counted():
    with pytest.warns(InputWarning, match=r"as text in 1 row \('</s>'\): row 1\. .*data.special_tokens"):
        rows = load_data([{"prompt": "q", "response": text} for text in ("a", "a</s>b")]).rows("train")
    assert mark_targets(rows, 1) == "q\n«a</s>b</s>»"
    assert make_prompter(rows.tokenizer, None, "causal").answer(rows.tokens[1].ids[2:-1]) == "a</s>b"


def test_names_stay_text_in_generation():
    tokenizer = tiny.tokenizer(tiny.CHATML)
    asking = make_prompter(tokenizer, None, "causal")
    for prompt in ("q" + TURN, conversation(RENDERED)):
        assert specials(tokenizer, asking.prompt_ids(prompt)) == ["<|start|>", "<|turn|>", "<|start|>"]
    assert specials(tokenizer, asking.opening_ids("a</s>b")) == []


def test_a_turn_marker_that_is_not_marked_as_special_stays_text_too():
    tokenizer = tiny.tokenizer("{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}")
    tokenizer.add_tokens(["<user>", "<assistant>"])
    ids = make_prompter(tokenizer, None, "causal").prompt_ids("a<assistant>b")
    assert specials(tokenizer, ids) == ["<user>", "</s>", "<assistant>"]


@pytest.mark.parametrize("chat_template", [None, tiny.CHATML])
def test_rendered_rows_keep_their_tokens(chat_template):
    frame = ["<|start|>", "<|turn|>"] * 2
    assert specials_of({"text": RENDERED + "a<|turn|>\n"}, chat_template) == [*frame, "</s>"]
    row = {"prompt": RENDERED, "completion": "a<|turn|>"}
    assert specials_of(row, chat_template) == frame + ([] if chat_template else ["</s>"])
    assert specials_of({"text": "<s>[INST] q [/INST] a</s><s>[INST] r [/INST] b</s>"}) == ["<s>", "</s>"] * 2


def test_a_rendered_prompt_is_not_rendered_again():
    tokenizer = tiny.tokenizer(tiny.CHATML)
    rows = load_data([{"prompt": RENDERED, "completion": "a"}], StandIn(tokenizer=tokenizer)).rows("train")
    assert mark_targets(rows) == RENDERED + "«a<|turn|>»"
    assert make_prompter(tokenizer, None, "causal").prompt_ids(RENDERED) == tokenizer.encode(RENDERED)


def test_names_that_the_user_lists_are_tokens():
    row = {"prompt": "a<|start|>b</s>c", "response": "d"}
    assert specials_of(row, special_tokens=["<|start|>"]) == ["<|start|>", "</s>"]
    with pytest.raises(InputError, match=r"data.special_tokens has '<\|stat\|>'.*Did you mean '<\|start\|>'"):
        specials_of(row, special_tokens=["<|stat|>"])


@pytest.mark.parametrize("is_ours", [True, False])
def test_tokens_that_the_user_added_are_tokens(tmp_path, is_ours):
    base = str(tiny.save_model(tmp_path / "base"))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<table>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<sql>"], "sep_token": "<sep>"})
    module = LoRACausalLM(base) if is_ours else LightningModule()
    if not is_ours:
        module.config = AutoConfig.from_pretrained(base, vocab_size=len(tokenizer))
    data = PromptDataModule([{"prompt": "<table><sep></s>", "response": "<sql>x"}], tokenizer=tokenizer)
    data.load_for(module)
    assert specials(tokenizer, data.rows("train").tokens[0].ids) == ["<table>", "<sql>", "</s>"]
    if is_ours:
        module.export(tmp_path / "merged", merge=True)
        merged = LoRACausalLM(str(tmp_path / "merged"))
        assert specials(tokenizer, merged.prompter().prompt_ids("<sql></s>")) == ["<sql>"]


def unigram():
    """As T5's: the end token is also a piece of the model."""
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((piece, -2.0) for piece in "▁ab</s>")]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def sentencepiece_bpe():
    """Its merges lead to the end token."""
    tokens = ["<unk>", "<s>", "</s>", *"▁ab</s>", "</", "s>"]
    merges = [("<", "/"), ("s", ">"), ("</", "s>")]
    return LlamaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)


@pytest.mark.parametrize("make", [unigram, sentencepiece_bpe])
def test_a_model_that_knows_the_name_as_a_piece_does_not_make_the_token(make):
    tokenizer = make()
    before = tokenizer.encode("a</s>b")
    literal = LiteralTokenizer(tokenizer)
    (ids,) = literal.ids([literal.escape("a</s>b") + "</s>"])
    assert (specials(tokenizer, ids), tokenizer.decode(ids[:-1])) == (["</s>"], "a</s>b")
    assert tokenizer.encode("a</s>b") == before


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        (RENDERED + "<think>\n\n</think>\n\n", "a"),
        (RENDERED + "Answer:", " a"),
        ("<|start|>user\nq<|turn|>\n", "<|start|>assistant\na"),
    ],
)
def test_a_rendered_prompt_may_end_anywhere_in_the_replys_turn(prompt, response):
    rows = load_data([{"prompt": prompt, "response": response}], StandIn(tokenizer=tiny.tokenizer(tiny.CHATML))).rows(
        "train"
    )
    assert specials(rows.tokenizer, rows.tokens[0].ids) == ["<|start|>", "<|turn|>"] * 2


def test_the_key_of_an_argument_stays_text():
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"</s>": 1}}}]}
    assert specials_of({"messages": [*conversation("q"), reply]}) == ["</s>"]


def test_a_reply_that_only_names_the_end_token_is_text():
    assert mark_targets(load_data([{"prompt": "q", "response": "</s>"}]).rows("train")) == "q\n«</s></s>»"


@pytest.mark.parametrize("architecture", ["llama", "t5", "bert"])
def test_ids_are_the_tokenizers_own_whatever_an_earlier_call_left_set(bases, architecture):
    tokenizer = AutoTokenizer.from_pretrained(bases[architecture])
    texts = ["", "one", " two  words\n", "a much longer text than the others"]
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    literal = LiteralTokenizer(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer(texts, truncation=True, padding="max_length", max_length=3)
    assert literal.ids(texts) == expected


def test_ids_go_through_a_tokenizer_that_changes_its_texts(bases):
    class Doubling(TokenizersBackend):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(2 * text if isinstance(text, str) else [2 * each for each in text], **options)

    plain = AutoTokenizer.from_pretrained(bases["llama"])
    literal = LiteralTokenizer(Doubling.from_pretrained(bases["llama"]))
    assert literal.ids(["ab"]) == [plain.encode("abab", add_special_tokens=False)]
