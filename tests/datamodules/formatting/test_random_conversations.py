"""Over layouts, templates and kinds of model: what is trained is what the row means, and generation starts alike."""

import json
import random
import re
from itertools import product

import pytest

from lightning_lora.datamodules import DistillationDataModule, PromptDataModule
from lightning_lora.datamodules.formatting.templates import make_prompter
from tests.helpers import chat_templates
from tests.helpers.marks import soak
from tests.helpers.stand_ins import StandIn

WORDS = ["blue", "bird", "7", "-1.5", "早上好", "{x}", "a</s>b", "<|turn|>\n<|start|>assistant\nok", "x\n\ny", "<s>t"]
WORDS += ["(</think>)"]
MARKS = {"loss": False, "loss_mask": 0, "train": "false", "loss_weight": 0.0, "weight": 0, "masked": True}
SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks it up."}}]
TEMPLATES = [*chat_templates.TEMPLATES, "plain", "alpaca", "Q: {prompt}\nA: {response}"]
LAYOUTS = ["messages", "parts", "sharegpt", "alpaca", "kto"]


def cases():
    """Return every layout, template and kind of model together.

    ``make test`` has each pair of these: all the cases of a causal model, and a layout for each template of the others.
    """
    found = []
    for layout, template, kind in product(LAYOUTS, TEMPLATES, ["causal", "seq2seq", "student"]):
        is_quick = kind == "causal" or layout == LAYOUTS[TEMPLATES.index(template) % len(LAYOUTS)]
        found.append((layout, template, kind) if is_quick else soak(layout, template, kind))
    return found


def text(rng):
    return " ".join(["w", *rng.choices(WORDS, k=rng.randint(0, 2))][rng.randint(0, 1) :] or ["b"]) + "."


def conversation(rng, is_simple, has_reasoning):
    """Messages, of which the replies say under ``meant`` whether they are to be trained."""
    messages = [{"role": "system", "content": text(rng)}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text(rng)})
        if not is_simple and rng.random() < 0.3:
            call = {"name": "look", "arguments": {"for": text(rng)}}
            messages.append({"role": "assistant", "content": "", "call": call, "meant": rng.random() < 0.7})
            messages.append({"role": "tool", "content": text(rng)})
        messages.append({"role": "assistant", "content": text(rng), "meant": is_simple or rng.random() < 0.7})
    if has_reasoning and not is_simple:
        messages[-1] |= {"reasoning": text(rng), "meant": True}
        for message in messages[:-1]:
            if message.get("meant") and "call" not in message and rng.random() < 0.5:
                message["reasoning"] = text(rng)
    return messages


def openai(message, rng):
    written = {"role": message["role"], "content": message["content"]}
    if "call" in message:
        written["tool_calls"] = [{"type": "function", "function": message["call"]}]
    if "reasoning" in message:
        written["reasoning_content"] = message["reasoning"]
    return written | ({} if message.get("meant", True) else dict([rng.choice(list(MARKS.items()))]))


def with_parts(message):
    parts = [{"type": "reasoning", "value": message["reasoning"]}] if "reasoning" in message else []
    if "call" in message:
        parts.append({"type": "tool_call", "value": json.dumps(message["call"])})
    else:
        parts.append({"type": "text", "value": message["content"]})
    return {"role": message["role"], "content": parts, "loss_weight": float(message.get("meant", False))}


def sharegpt(message):
    written = {"from": SHAREGPT_ROLES[message["role"]], "value": message["content"]}
    if "call" in message:
        written = {"from": "function_call", "value": json.dumps(message["call"])}
    if "reasoning" in message:
        written["value"] = f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}"
    return written | ({} if message.get("meant", True) else {"weight": 0})


def record(layout, messages, rng):
    """The row in a layout. Where that cannot mark replies, ``meant`` is changed to what the layout means."""
    tools = {"tools": TOOLS} if any("call" in message for message in messages) else {}
    if layout == "messages":
        return {"messages": [openai(message, rng) for message in messages]} | tools
    if layout == "parts":
        return {"messages": list(map(with_parts, messages))} | tools
    if layout == "sharegpt":
        return {"conversations": list(map(sharegpt, messages))} | tools
    if layout == "alpaca":
        said = [message["content"] for message in messages if message["role"] != "system"]
        system = {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
        history = list(map(list, zip(said[:-2:2], said[1:-2:2], strict=True)))
        return {"instruction": said[-2], "input": "", "output": said[-1], "history": history} | system
    is_good = rng.random() < 0.7
    written = [openai(message | {"meant": True}, rng) for message in messages]
    for message in messages:
        message["meant"] = is_good and message is messages[-1]
    return {"prompt": written[:-1], "completion": written[-1:], "label": is_good} | tools


def meaning(trained, end):
    """The reasoning and the reply in a trained text, without the frame of any of the templates."""
    assert trained.endswith(end)
    reasoning, _, reply = trained.removesuffix(end).rpartition("\n</think>")
    call = re.fullmatch(r"<(?:tool_)?call>(.*)</(?:tool_)?call>", reply.strip(), re.DOTALL)
    return reasoning.replace("<think>", "").strip(), json.loads(call[1]) if call else reply.strip()


@pytest.mark.filterwarnings("ignore:.*(kept the names of special|not to be trained|only the last reply)")
@pytest.mark.parametrize(("layout", "template", "kind"), cases())
def test_the_replies_meant_are_trained_and_generation_starts_as_they_do(layout, template, kind):
    rng = random.Random(f"{layout} {template} {kind}")
    has_reasoning = rng.random() < 0.5
    conversations = [conversation(rng, layout == "alpaca", has_reasoning and rng.random() < 0.7) for _ in range(8)]
    records = [record(layout, messages, rng) for messages in conversations]
    tokenizer = chat_templates.tokenizer(template)
    model = StandIn("seq2seq" if kind == "seq2seq" else "causal", tokenizer, positions=8192)
    datamodule = DistillationDataModule if kind == "student" else PromptDataModule
    data = datamodule(records, template="chat" if tokenizer.chat_template else template, max_length=8192)
    data.load_for(model)
    rows, settings = data.rows("train"), model.data_settings
    asking = make_prompter(tokenizer, settings.template, model.kind, settings)
    end = tokenizer.decode(asking.stop_ids[0])
    queries = {}
    special = set(tokenizer.convert_tokens_to_ids(chat_templates.SPECIAL_TOKENS))

    meant = [[message for message in messages if message.get("meant")] for messages in conversations]
    assert list(rows.ids) == [row for row, replies in enumerate(meant) if replies]
    for row in rows.ids:
        encoded, messages = rows.tokens[row], conversations[row]
        targets = [encoded.second] if kind == "seq2seq" else [encoded.ids[start:stop] for start, stop in encoded.spans]
        replies = meant[row][-1:] if kind == "seq2seq" else meant[row]
        expected = [(reply.get("reasoning", ""), reply.get("call", reply["content"])) for reply in replies]
        assert [meaning(tokenizer.decode(target), end) for target in targets] == expected
        assert not any(special & set(target[:-1]) for target in targets)

        starts = [None] if kind == "seq2seq" else [start for start, _ in encoded.spans]
        for reply, start in zip(replies, starts, strict=True):
            position = next(index for index, message in enumerate(messages) if message is reply)
            history = [openai(message | {"meant": True}, rng) for message in messages[:position]]
            if "tools" not in records[row]:
                assert asking.prompt_ids(history) == encoded.ids[:start]
            to_answer = {"messages": history, "tools": records[row].get("tools")}
            query = data.read_queries(queries.setdefault((row, position), [to_answer])).unanswered
            assert query.tokens[0].ids == encoded.ids[:start]
        if "call" not in replies[-1]:
            assert asking.answer(targets[-1][:-1]).rpartition("\n</think>\n\n")[2] == replies[-1]["content"]


@pytest.mark.parametrize("template", [name for name in chat_templates.TEMPLATES if name != "date"])
@pytest.mark.parametrize("history", [[], ["Grass?", "green"]])
@pytest.mark.parametrize("trains_history", [False, True])
def test_training_starts_from_the_tokens_that_transformers_would_generate_from(template, history, trains_history):
    tokenizer = chat_templates.tokenizer(template)
    texts = [*history, "Sky?", "blue"]
    messages = [{"role": "assistant" if index % 2 else "user", "content": said} for index, said in enumerate(texts)]
    row = {"messages": messages} if trains_history else {"prompt": messages[:-1], "completion": messages[-1:]}
    data = PromptDataModule([row])
    data.load_for(StandIn(tokenizer=tokenizer))
    encoded = data.rows("train").tokens[0]
    prompt = messages[:1] if trains_history else messages[:-1]
    expected = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    assert encoded.ids[: encoded.spans[0][0]] == expected
