import json
import shutil
import string
from dataclasses import replace

import pytest
import torch
import transformers

from eagle_train.errors import InputError
from eagle_train.recipe.load import load_recipe
from eagle_train.records import Features, Request, Sample, Sampling, Skip
from eagle_train.target import model as target_model
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from eagle_train.teacher import embedded, slots
from eagle_train.teacher.embedded import EmbeddedTeacher
from tests.support import tiny

LAYERS = 2, 4, 5


def teacher_of(target, **settings):
    recipe = load_recipe(
        None, {f"generate.{key}": value for key, value in ({"max_tokens": 30} | settings).items()}
    )
    return EmbeddedTeacher(recipe, read_tensors(read_target(target)), LAYERS)


def requests(count, **fields):
    return [Request(row["id"], row["id"], row["messages"], **fields) for row in tiny.conversations(count)]


def of_kind(results, kind):
    return {result.key: result for result in results if isinstance(result, kind)}


def replies(teacher, asked):
    return {key: sample.reply for key, sample in of_kind(teacher.generate(asked), Sample).items()}


def assert_states(model, sample, features):
    aux, final, logits = tiny.plain_states(model, sample.tokens[:-1], LAYERS)
    reply = slice(len(sample.prompt) - 1, None)
    want = aux, final[reply], logits[reply].logsumexp(-1), logits[reply].argmax(-1)
    got = torch.cat(features.aux), features.final, features.log_norm, features.top_ids[:, 0]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache_bytes", [1 << 30, 330_000], ids=["roomy", "so-small-that-some-are-put-back"])
def test_batched_replies_and_states_equal_plain_forward_passes(target, monkeypatch, cache_bytes):
    monkeypatch.setattr(embedded, "CPU_BATCH", 5)
    monkeypatch.setattr(embedded, "CPU_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(embedded, "HEADROOM", 0)
    monkeypatch.setattr(slots, "SPARE_COLUMNS", 4)
    monkeypatch.setattr(target_model, "PREFILL_CHUNK", 16)
    teacher, model = teacher_of(target), tiny.load(target)
    results = list(teacher.generate(requests(14)))
    samples, features = of_kind(results, Sample), of_kind(results, Features)
    assert len(samples) == 14 and len({len(sample.reply) for sample in samples.values()}) > 2
    for sample, captured in zip(samples.values(), teacher.capture(samples.values()), strict=True):
        assert sample.reply == tiny.greedy(model, sample.prompt, 30)
        assert sample.cut == (sample.reply[-1] not in tiny.STOP_IDS)
        assert_states(model, sample, features[sample.key])
        assert_states(model, sample, captured)


def test_the_batch_stays_full_as_replies_end(target, monkeypatch):
    monkeypatch.setattr(embedded, "CPU_BATCH", 4)
    teacher, sizes = teacher_of(target), []
    teacher.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    replies(teacher, requests(20))
    last_prefill = max(at for at, (_, length) in enumerate(sizes) if length > 1)
    assert {batch for batch, length in sizes[1:last_prefill] if length == 1} == {4}


def test_sampling_follows_the_request_then_the_recipe_then_the_generation_config(target, tmp_path):
    sampling_target = shutil.copytree(target, tmp_path / "target")
    config = {"do_sample": True, "temperature": 2.0, "eos_token_id": tiny.STOP_IDS}
    (sampling_target / "generation_config.json").write_text(json.dumps(config))
    greedy, hot = replies(teacher_of(target), requests(4)), replies(teacher_of(sampling_target), requests(4))
    assert greedy != hot
    assert replies(teacher_of(sampling_target, temperature=0), requests(4)) == greedy
    assert replies(teacher_of(target, temperature=0), requests(4, sampling=Sampling(2.0))[::-1]) == hot
    assert replies(teacher_of(sampling_target), requests(4, sampling=Sampling(top_k=1))) == greedy
    assert replies(teacher_of(sampling_target, seed=1), requests(4)) != hot
    assert replies(teacher_of(target), requests(4, sampling=Sampling(max_tokens=3))) == {
        key: reply[:3] for key, reply in greedy.items()
    }


def test_a_stop_string_ends_the_reply(target):
    teacher, tokenizer = teacher_of(target), transformers.AutoTokenizer.from_pretrained(target)
    whole = replies(teacher, requests(12))
    stopped = replies(teacher, requests(12, sampling=Sampling(stop=tuple(string.ascii_letters))))
    for key, reply in whole.items():
        letters = [
            at for at, token in enumerate(reply) if tokenizer.decode([token]) in set(string.ascii_letters)
        ]
        assert stopped[key] == reply[: min([*letters, len(reply)]) + 1]
    assert stopped != whole


def test_tools_turns_and_switches_reach_the_template(target):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"b": 1}}}
    messages = [
        {"role": "user", "content": "x"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "y"},
    ]
    request = Request(
        "k", "c", messages, [{"function": {"name": "f"}, "type": "function"}], {"thinking": True}
    )
    (sample,) = of_kind(
        teacher_of(target, chat_template_kwargs={"thinking": False}).generate([request]), Sample
    ).values()
    assert transformers.AutoTokenizer.from_pretrained(target).decode(sample.prompt) == (
        '<|start|>tools [{"type": "function", "function": {"name": "f", "description": null, "parameters": null}}]'
        '<|end|><|start|>u x<|end|><|start|>a {"arguments": {"b": 1}, "name": "f"}'
        "<|end|><|start|>t y<|end|><|start|>a <think>"
    )


def test_logged_replies_and_rendered_prompts_are_not_templated_twice(target):
    tokenizer, (plain,) = transformers.AutoTokenizer.from_pretrained(target), requests(1)
    logged = replace(plain, key="logged", logged_reply={"role": "assistant", "content": "ok"})
    rewritten = replace(logged, key="rewritten", template_kwargs={"thinking": True})
    rendered = Request("rendered", "c", rendered="<|start|>u x<|end|>")
    results = list(
        teacher_of(target).generate([logged, rewritten, rendered, Request("ids", "c", rendered=[5, 6])])
    )
    samples = of_kind(results, Sample)
    assert tokenizer.decode(samples["logged"].reply) == "ok<|end|>"
    assert tokenizer.decode(samples["rendered"].prompt) == rendered.rendered and samples["ids"].prompt == [
        5,
        6,
    ]
    assert "does not render the logged reply" in of_kind(results, Skip)["rewritten"].reason


def test_odd_requests_are_skipped_with_a_reason(target):
    odd = [
        Request(key, key, [{"role": "user", "content": text}])
        for key, text in {"refused": "refuse", "long": "x" * 600}.items()
    ]
    results = list(teacher_of(target).generate([*odd, Request("ids", "c", rendered=[999]), *requests(3)]))
    skips = of_kind(results, Skip)
    assert (
        "template" in skips["refused"].reason
        and "context" in skips["long"].reason
        and "vocabulary" in skips["ids"].reason
    )
    assert len(of_kind(results, Features)) == 3


def test_states_that_are_not_finite_spoil_only_their_own_request(target):
    teacher = teacher_of(target)
    clean = replies(teacher, requests(4))
    assert not any(299 in reply for reply in clean.values())
    teacher.model.model.get_input_embeddings().weight.data[299] = torch.nan
    results = list(teacher.generate([Request("bad", "c", rendered=[1, 299, 7]), *requests(4)]))
    assert list(of_kind(results, Skip)) == ["bad"]
    assert {key: sample.reply for key, sample in of_kind(results, Sample).items()} == clean


def test_an_output_layer_that_is_not_the_models_is_refused(target):
    tensors = read_tensors(read_target(target))
    with pytest.raises(InputError, match="does not reproduce"):
        EmbeddedTeacher(load_recipe(None, {}), replace(tensors, lm_head=tensors.embedding), LAYERS)
