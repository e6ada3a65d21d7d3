"""How far `plan` is from a real tokenization of every request, on mixed chat and agent traffic.

    python scripts/scale/estimate.py

The target is a config and a BPE tokenizer that is trained on the spot, on the prose alone, so that logs and Chinese take
several times as many tokens a character. Its template adds a system prompt of its own, and drops reasoning
once the user speaks again.
"""

import json
import random
import tempfile
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

import eagle_train

Row = dict[str, Any]
FIGURES = "prompt_tokens", "distinct_prompt_tokens", "longest_prompt"
SPECIAL = ["<|start|>", "<|end|>"]
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|start|>system\nYou are a helpful assistant.<|end|>\n{% endif %}"
    "{% if tools %}<|start|>tools\n{{ tools | tojson(indent=2) }}<|end|>\n{% endif %}"
    "{% set asked = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > asked.at %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


class Writer:
    """Seeded text of three kinds. A size is in words."""

    def __init__(self, seed: int = 0) -> None:
        self.draw = draw = random.Random(seed)
        self._words = ["".join(draw.choices("etaoinshrdlucm", k=draw.randint(2, 9))) for _ in range(3000)]
        self._odds = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def prose(self, size: int) -> str:
        return " ".join(self.draw.choices(self._words, cum_weights=self._odds, k=size)) + "."

    def chinese(self, size: int) -> str:
        return "".join(chr(0x4E00 + self.draw.randrange(2000)) for _ in range(size))

    def log(self, size: int) -> str:
        return "\n".join(f"[{self.draw.getrandbits(40):x}] {self.prose(3)}" for _ in range(size // 8 + 1))

    def any(self, size: int) -> str:
        return self.draw.choice([self.prose, self.prose, self.chinese, self.log])(size)


def say(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def chats(writer: Writer, count: int) -> Iterator[Row]:
    """Two in three have one of five system prompts."""
    systems = [[], [], *([say("system", writer.prose(size))] for size in (10, 20, 40, 60, 150))]
    for _ in range(count):
        question = say("user", writer.any(writer.draw.randint(5, 40)))
        yield {"messages": [*writer.draw.choice(systems), question]}


def documents(writer: Writer, count: int, words: int) -> Iterator[Row]:
    """Each text is asked about twice, in the message that holds it."""
    for _ in range(count // 2):
        text = writer.prose(writer.draw.randint(words * 9 // 10, words))
        yield from ({"messages": [say("user", f"{text}\n{writer.any(20)}")]} for _ in range(2))


def sessions(writer: Writer, count: int, turns: int) -> Iterator[Row]:
    """A row for each request, as a gateway logs them."""
    system = say("system", writer.prose(800))
    functions = ({"name": f"tool_{n}", "description": writer.prose(30), "parameters": {}} for n in range(6))
    tools = [{"type": "function", "function": function} for function in functions]
    for _ in range(count):
        history = [system, say("user", writer.any(60))]
        for turn in range(writer.draw.randint(turns // 2, turns * 3 // 2)):
            yield {"messages": list(history), "tools": tools}
            function = {"arguments": {"query": writer.prose(8)}, "name": "tool_1"}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            thought = {"tool_calls": [call], "reasoning_content": writer.prose(writer.draw.randint(1, 100))}
            result = writer.any(int(writer.draw.expovariate(1 / 150)) + 1)
            answer = say("tool", result) | {"tool_call_id": call["id"]}
            if writer.draw.random() < 0.15:
                thought, answer = {"reasoning_content": thought["reasoning_content"]}, say("user", result)
            history += say("assistant", writer.prose(15)) | thought, answer


def save_target(folder: Path, writer: Writer, context: int = 131072) -> Any:
    """Returns its tokenizer."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([writer.prose(50_000)], 4096, show_progress=False, special_tokens=SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        chat_template=TEMPLATE,
        eos_token=SPECIAL[1],
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 2}
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], vocab_size=4096, max_position_embeddings=context, **sizes
    ).save_pretrained(folder)
    return tokenizer


def tokenized(tokenizer: Any, rows: list[Row], context: int = 131072) -> dict[str, int]:
    """The true figures, where each row is one request."""
    texts = (
        tokenizer.apply_chat_template(
            row["messages"], row.get("tools"), add_generation_prompt=True, tokenize=False
        )
        for row in rows
    )
    prompts = []
    while batch := list(islice(texts, 16)):
        encoded = tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        prompts += [np.array(each.ids, np.int32) for each in encoded if len(each) < context]
    prompts.sort(key=np.ndarray.tobytes)
    shared = sum(int(np.cumprod(a[: len(b)] == b[: len(a)]).sum()) for a, b in pairwise(prompts))
    lengths = list(map(len, prompts))
    return dict(zip(FIGURES, (sum(lengths), sum(lengths) - shared, max(lengths)), strict=True))


def errors(target: Path, log: Path, rows: list[Row], real: dict[str, int]) -> dict[str, float]:
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    planned = eagle_train.plan(target=target, traffic=log, out=log.parent)
    return {name: planned["estimates"][name] / real[name] - 1 for name in FIGURES}


def estimate_error(folder: Path) -> dict[str, Any]:
    writer, target = Writer(), folder / "estimate-target"
    tokenizer = save_target(target, writer)
    rows = [*chats(writer, 20_000), *sessions(writer, 12, 20), *documents(writer, 100, 52_000)]
    real = tokenized(tokenizer, rows)
    orders = {"chats_first": rows, "chats_last": rows[::-1], "shuffled": writer.draw.sample(rows, len(rows))}
    parts = {name: errors(target, folder / "estimate.jsonl", order, real) for name, order in orders.items()}
    return {
        "estimate_error": max(abs(error) for part in parts.values() for error in part.values()),
        "estimate_errors": parts,
        "estimate_traffic": {"requests": len(rows), **real},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(estimate_error(Path(scratch)), indent=2))
