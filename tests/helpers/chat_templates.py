"""Small chat templates that behave as the families of real ones do, and a tokenizer with their awkward merges."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|turn|>\n{% endif %}"
_DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|turn|>\n{% endif %}"
_DATE = "<|start|>system\nToday is {{ strftime_now('%d %B %Y, %H:%M:%S') }}.<|turn|>\n"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_LAST_BLOCK = (
    "{% if m.role == 'assistant' and loop.last %}{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}"
    "{% endif %}"
)
_EMPTY_BLOCK = "{{ '<think>\\n\\n</think>\\n\\n' }}"
_OPEN_BLOCK = "{{ '<think>\\n' }}"


def _chat(first="", reply_start="", content="{{ m.content }}", prompt_end=""):
    turn = f"<|start|>{{{{ m.role }}}}\n{reply_start}{content}{_CALLS}<|turn|>\n"
    prompt = f"{{% if add_generation_prompt %}}<|start|>assistant\n{prompt_end}{{% endif %}}"
    return f"{first}{_TOOLS}{{% for m in messages %}}{turn}{{% endfor %}}{prompt}"


TEMPLATES = {
    "default system prompt": _chat(first=_DEFAULT_SYSTEM),
    "date": _chat(first=_DATE),
    "opens its own reasoning": _chat(
        reply_start=_LAST_BLOCK, prompt_end=f"{{% if enable_thinking is false %}}{_EMPTY_BLOCK}{{% endif %}}"
    ),
    "prompt opens reasoning": _chat(reply_start=_LAST_BLOCK, prompt_end=_OPEN_BLOCK),
    "prompt opens reasoning that replies lose": _chat(
        content="{{ m.content.split('</think>')[-1].lstrip() }}", prompt_end=_OPEN_BLOCK
    ),
    "prompt closes reasoning by default": _chat(
        reply_start=_LAST_BLOCK,
        prompt_end=f"{{% if enable_thinking %}}{_OPEN_BLOCK}{{% else %}}{_EMPTY_BLOCK}{{% endif %}}",
    ),
    "prompt always closes reasoning": _chat(reply_start=_LAST_BLOCK, prompt_end=_EMPTY_BLOCK),
    "no system turn and no tools": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% else %}{{ raise_exception('Unknown role.') }}{% endif %}{% endfor %}"
    ),
}
SPECIAL_TOKENS = ["<s>", "</s>", "<|start|>", "<|turn|>"]


def tokenizer(template=None):
    """Return a byte-level tokenizer in which two newlines are one token, and so is a space before a ``b``."""
    merges = [("Ċ", "Ċ"), ("Ġ", "b")]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES.get(template)
    )
