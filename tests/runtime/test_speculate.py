import copy

import pytest
import torch

import eagle_train
from eagle_train.assess.lossless import check_lossless
from eagle_train.drafts.folder import read_head
from eagle_train.errors import EagleTrainError
from eagle_train.recipe.model import Recipe
from eagle_train.records import Sampling
from eagle_train.runtime.speculate import Drafting, Generation, speculate
from eagle_train.target.model import CachedSequence
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import tiny
from tests.support.dense import dense_logits
from tests.support.runs import cli, refused
from tests.support.synthetic import LATENT, random_head, random_tokens, sample

WAYS = {"chain": Drafting(4), "tree": Drafting(4, tree=12)}


def replies(loaded, prompts, how, ends=lambda reply: reply[-1] in tiny.STOP_IDS, **sampling):
    batch = [Generation(prompt, Sampling(**sampling)) for prompt in prompts]
    speculate(*loaded, batch, how, ends)
    return batch


@pytest.mark.parametrize("k", [1, 3, 6])
def test_greedy_tokens_are_the_targets_and_rounds_are_evals(target, trained, tmp_path, k):
    rows = [{"messages": [{"role": "user", "content": f"{word} now"}]} for word in tiny.WORDS[:8]]
    options = {"target": target, "max_tokens": 40, "k": k}
    predicted = eagle_train.evaluate(
        trained, traffic=tiny.write_traffic(tmp_path / "t.jsonl", rows), **options
    )
    made = [eagle_train.generate(trained, prompt=row["messages"][0]["content"], **options) for row in rows]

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
    aux, drafter, seen = torch.cat(sample(tokens, 1).aux), head.drafter(4), 0
    for end in (9, 10, 13, 29):
        drafts = drafter.chain(aux[seen:end], tokens[seen + 1 : end + 1], 4, None, None).tokens[1:]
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


@pytest.mark.parametrize("changes", [{}, LATENT, {"sliding_window": 3, "num_hidden_layers": 2}])
@torch.no_grad()
def test_the_tree_holds_the_likeliest_paths_of_the_dense_reference(changes):
    """The best of all 5 + 25 + 125 paths."""
    head, tokens = random_head(draft_vocab_size=5, **changes), random_tokens(9, 0)
    aux, ids = torch.cat(sample(tokens, 1).aux), head.draft_ids.tolist()
    scores = {(): 0.0}
    for depth in range(3):
        for path in [path for path in scores if len(path) == depth]:
            padded = torch.tensor([*tokens, *path, ids[0]])
            logits = dense_logits(head.spec, head.state_dict(), head.embedding, padded, aux, depth + 1)[
                -1, -1
            ]
            scores |= {
                (*path, i): scores[path] + float(p) for i, p in zip(ids, logits.log_softmax(-1), strict=True)
            }
    tree, paths = head.drafter(3).tree(aux, tokens[1:], 3, 8), [()]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    assert set(paths) == set(sorted(scores, key=scores.get, reverse=True)[:9]) and max(map(len, paths)) > 1


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_a_batch_gives_each_prompt_the_targets_tokens_and_its_own_rounds(target, loaded, prompts, how):
    model, batch = tiny.load(target), replies(loaded, prompts[:8], how, max_tokens=30)
    for made in batch:
        (alone,) = replies(loaded, [made.prompt], how, max_tokens=30)
        assert made.reply == tiny.greedy(model, made.prompt, 30) and made.rounds == alone.rounds
    assert len({len(made.reply) for made in batch}) > 2 and max(max(made.rounds or [0]) for made in batch) > 1


def test_a_tree_takes_fewer_rounds_than_a_chain(loaded, prompts):
    chain, tree = (
        sum(len(m.rounds) for m in replies(loaded, prompts[:16], how, lambda reply: False, max_tokens=30))
        for how in WAYS.values()
    )
    assert tree < chain


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_a_stop_token_inside_an_accepted_run_ends_the_reply(loaded, prompts, how):
    batch = replies(loaded, prompts[:8], how, lambda reply: False, max_tokens=30)
    whole = next(made for made in batch if max(made.rounds) > 1)
    at = next(index for index, count in enumerate(whole.rounds) if count > 1)
    stop = 1 + sum(count + 1 for count in whole.rounds[:at]) + 1
    (made,) = replies(loaded, [whole.prompt], how, lambda reply: len(reply) == stop, max_tokens=30)
    assert made.reply == whole.reply[:stop] and made.rounds == [*whole.rounds[:at], 1]


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_a_reply_ends_with_the_context(target, loaded, how):
    prompts = [random_tokens(505, 0), random_tokens(511, 1)]
    for made in replies(loaded, prompts, how, lambda reply: False):
        assert made.reply == tiny.greedy(tiny.load(target), made.prompt, 512 - len(made.prompt), stop_ids=[])


@pytest.mark.parametrize("how", [*WAYS.values(), Drafting(3, rule="probabilistic")])
@pytest.mark.parametrize("fault", ["nan", "ids"])
def test_a_broken_head_cannot_change_the_output(target, loaded, prompts, how, fault):
    head = copy.deepcopy(loaded[1])
    if fault == "nan":
        head.fc.weight.data[0] = torch.nan
    else:
        head.draft_ids[::2], head.draft_ids[1::4] = -1, 10**6
    (made,) = replies((loaded[0], head), prompts[:1], how, max_tokens=12, temperature=1.0, top_k=1)
    assert made.reply == tiny.greedy(tiny.load(target), prompts[0], 12)


def test_a_target_that_gives_nan_is_an_error(loaded, prompts):
    model = copy.deepcopy(loaded[0])
    model.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(EagleTrainError, match="not finite"):
        replies((model, loaded[1]), prompts[:1], WAYS["chain"])


def test_streamed_pieces_add_up_to_each_reply(target, long_run):
    pieces = []
    result = eagle_train.generate(
        long_run / "head",
        target=target,
        prompt=tiny.WORDS[:3],
        max_tokens=30,
        tree=8,
        on_text=lambda *piece: pieces.append(piece),
    )
    texts = ["".join(text for index, text in pieces if index == at) for at in range(3)]
    assert texts == [reply["text"] for reply in result["replies"]] and len(pieces) > 6
    arguments = (
        "generate",
        long_run / "head",
        "--target",
        target,
        "--prompt",
        tiny.WORDS[0],
        "--max-tokens",
        30,
    )
    assert cli(*arguments, "--stream").stdout == cli(*arguments).stdout
    assert "no --json" in refused(*arguments, "--stream", "--json")
    assert "for a chain" in refused(*arguments, "--tree", 4, "--rule", "probabilistic")


def test_the_lossless_check_fails_when_the_cache_is_not_rewound(long_run, target, prompts, monkeypatch):
    tensors = read_tensors(read_target(target))
    arguments = Recipe(), tensors, read_head(long_run / "head", tensors), prompts
    assert check_lossless(*arguments)[0]["status"] == "passed"
    monkeypatch.setattr(CachedSequence, "rewind", lambda self, length: None)
    result, (finding,) = check_lossless(*arguments)
    assert (result["status"], finding.code, finding.severity) == ("failed", "not_lossless", "error")
