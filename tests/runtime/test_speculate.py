from collections import Counter
from dataclasses import replace

import pytest
import torch

import eagle_train
from eagle_train.assess.lossless import check_lossless
from eagle_train.formats.folder import read_head
from eagle_train.recipe.model import TargetSettings
from eagle_train.records import Sampling
from eagle_train.runtime.drafter import Drafter
from eagle_train.runtime.speculate import speculate
from eagle_train.target.model import Stream, TargetModel
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import tiny
from tests.support.dense import dense_logits
from tests.support.runs import lines
from tests.support.synthetic import LATENT, random_head, random_tokens, sample


@pytest.fixture(scope="module")
def loaded(target, long_run):
    tensors = read_tensors(read_target(target))
    head = read_head(long_run / "head", tensors).build(tensors)
    return TargetModel(tensors.spec, TargetSettings(), head.spec.aux_layers), head


@pytest.fixture(scope="module")
def prompts(run):
    return [row["prompt"] for row in lines(run / "replies.jsonl")]


@pytest.mark.parametrize("k", [1, 3, 6])
def test_greedy_tokens_are_the_targets_and_rounds_are_evals(target, long_run, tmp_path, k):
    rows = [{"messages": [{"role": "user", "content": f"{word} now"}]} for word in tiny.WORDS[:8]]
    options = {"target": target, "max_tokens": 40, "k": k}
    predicted = eagle_train.evaluate(
        long_run / "head", traffic=tiny.write_traffic(tmp_path / "t.jsonl", rows), **options
    )
    made = [
        eagle_train.generate(long_run / "head", prompt=row["messages"][0]["content"], **options)
        for row in rows
    ]

    model, tokenizer = tiny.load(target), tiny.transformers.AutoTokenizer.from_pretrained(target)
    for row, result in zip(rows, made, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, return_dict=False)
        assert result["token_ids"] == tiny.greedy(model, prompt, 40)
    assert predicted["rounds"] == sum(result["rounds"] for result in made)
    accepted = [sum(result["per_position"][at] * result["rounds"] for result in made) for at in range(k)]
    assert [rate * predicted["rounds"] for rate in predicted["per_position"]] == pytest.approx(accepted)
    assert 0.2 < predicted["per_position"][0] < 0.95 and accepted[-1] > 0


@pytest.mark.parametrize(
    "changes", [{}, LATENT, {"sliding_window": 6, "num_hidden_layers": 2, "norm_output": True}]
)
@torch.no_grad()
def test_the_cached_drafter_equals_the_dense_reference(changes):
    head, tokens = random_head(**changes), random_tokens(30, 0)
    aux, drafter, seen = torch.cat(sample(tokens, 1).aux), Drafter(head), 0
    for end in (9, 10, 13, 29):
        drafts = drafter.draft(aux[seen:end], tokens[seen + 1 : end + 1], 4)
        logits = dense_logits(
            head.spec,
            head.state_dict(),
            head.embedding,
            torch.tensor(tokens[: end + 1] + drafts),
            aux[:end],
            4,
        )
        assert drafts == head.draft_ids[logits[:, -1].argmax(-1)].tolist()
        seen = end


def test_sampled_output_follows_the_targets_distribution(target, loaded, prompts):
    """Three tokens, each one of the top two, so that the eight outcomes can be enumerated."""
    model, prompt, draws = tiny.load(target), prompts[0], 300
    expected = {(): 1.0}
    for _ in range(3):
        tops = {
            reply: tiny.plain_states(model, prompt + list(reply), [1])[2][-1].topk(2) for reply in expected
        }
        expected = {
            (*reply, int(token)): chance * float(p)
            for reply, chance in expected.items()
            for token, p in zip(tops[reply].indices, (tops[reply].values / 0.7).softmax(-1), strict=True)
        }
    sampling = Sampling(0.7, top_k=2, max_tokens=3)
    made = [
        speculate(*loaded, prompt, replace(sampling, seed=seed), 2, lambda reply: False)
        for seed in range(draws)
    ]
    counts = Counter(tuple(generation.reply) for generation in made)
    assert set(counts) <= set(expected) and any(sum(generation.rounds) for generation in made)
    chi_square = sum((counts[reply] - draws * p) ** 2 / (draws * p) for reply, p in expected.items())
    assert chi_square < 24.3  # p = 0.001 at 7 degrees of freedom


def test_a_reply_ends_with_the_context(target, loaded):
    prompt = random_tokens(505, 0)
    made = speculate(*loaded, prompt, Sampling(), 5, lambda reply: False)
    assert made.reply == tiny.greedy(tiny.load(target), prompt, 7, stop_ids=[])


def test_the_lossless_check_fails_when_the_cache_is_not_rewound(loaded, prompts, monkeypatch):
    assert check_lossless(*loaded, prompts[:4], 3)[0]["status"] == "passed"
    monkeypatch.setattr(Stream, "rewind", lambda self, length: None)
    result, (finding,) = check_lossless(*loaded, prompts[:4], 3)
    assert (result["status"], finding.code, finding.severity) == ("failed", "not_lossless", "error")
