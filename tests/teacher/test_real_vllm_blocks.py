"""A real vLLM serves block drafts. There is one engine for each kind, so each draft has many features at once."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import eagle_train
from eagle_train.drafts.config import HeadConfig, design_head
from eagle_train.drafts.folder import StoredHead, read_head
from eagle_train.drafts.kinds import meta_head
from eagle_train.recipe.model import HeadSettings
from eagle_train.rollout.confirm import Trial
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import tiny, vllm
from tests.support.runs import codes, replies_of
from tests.support.synthetic import YARN

pytestmark = vllm.needs_vllm
SHARED = {"rope": YARN, "draft_vocab_size": 200, "sliding_window": 17}
DRAFTS = {
    "dflash": (3, SHARED | {"num_hidden_layers": 2, "sliding_layers": (0, 1), "own_mask": True}),
    "dspark": (7, SHARED | {"num_hidden_layers": 3, "sliding_layers": (0, 2), "causal_layers": (0, 2)}),
}
"""Each with its k. The first has two-way windows, and runs on runner V1. The second also has a full layer."""
TRAINING = {"train.learning_rate": 0.01, "train.freeze_output": False, "head.grow_vocab": False}


def write_random(folder, tensors, settings, seed=0, **changes):
    """Its norms are random too, or faults would hide."""
    spec = replace(design_head(HeadSettings(**settings), tensors.spec), **changes)
    torch.manual_seed(seed)
    weights = {
        name: torch.randn(x.shape) / x.shape[-1] ** 0.5 if x.dim() > 1 else 1 + 0.5 * torch.randn(x.shape)
        for name, x in meta_head(spec).state_dict().items()
    }
    ids = torch.randperm(spec.vocab_size)[: spec.draft_vocab_size].sort().values
    StoredHead(HeadConfig.for_target(spec, tensors.spec), weights, ids).write(folder)
    return folder


@torch.no_grad()
def our_rounds(head, model, replies, k):
    """For each round of the runtime's drafter: the anchor's position, the anchor, and the drafts."""
    rounds = []
    for row in replies:
        tokens, drafter, seen, at = row["prompt"] + row["reply"], head.drafter(k), 0, len(row["prompt"])
        aux = tiny.plain_states(model, tokens, head.spec.aux_layers)[0]
        while at < len(tokens) - 1:
            block = drafter.chain(aux[seen:at], tokens[seen + 1 : at + 1], k, None, None).tokens
            rounds.append((at, *block))
            seen = at
            at += next((step for step in range(k + 1) if [block[step]] != tokens[at + step :][:1]), k + 1)
    return rounds


def recorded(path):
    return {tuple(json.loads(line)) for line in path.read_text().splitlines()}


@pytest.fixture(scope="module")
def tensors(target):
    return read_tensors(read_target(target))


@pytest.fixture(scope="module")
def options(target, tmp_path_factory):
    """Some prompts are longer than a block of vLLM's cache, and than YaRN's first context."""
    rows, system = list(tiny.conversations(12)), {"role": "system", "content": " ".join(tiny.WORDS * 2)}
    rows[8:] = [{"messages": [system, row["messages"][-1]]} for row in rows[8:]]
    traffic = tiny.write_traffic(tmp_path_factory.mktemp("traffic") / "chat.jsonl", rows)
    return {"target": target, "traffic": traffic, "max_tokens": 32, "settings": {"eval.concurrency": []}}


@pytest.fixture(scope="module")
def served(tensors, long_run, options, tmp_path_factory):
    """Random drafts, each served by its report's command. Two epochs move them just so far that some are right."""
    folder, reports = tmp_path_factory.mktemp("blocks"), {}
    for kind, (k, changes) in DRAFTS.items():
        recording = {"extension": "recorded_drafts.Recorded", "DRAFTS_FILE": str(folder / f"{kind}.jsonl")}
        settings = vllm.for_blocks(kind == "dspark", "--max-num-seqs", "8", **recording)
        reports[kind] = eagle_train.distill(
            from_run=long_run,
            init=write_random(folder / f"random-{kind}", tensors, {"kind": kind}, **changes),
            out=folder / kind,
            epochs=2,
            k=k,
            settings=settings | TRAINING | {"server.swappable": True},
        )
    with vllm.started(folder, *(report["serve_command"] for report in reports.values())) as urls:
        found = {}
        for (kind, report), url in zip(reports.items(), urls, strict=True):
            eagle_train.regenerate(out=folder / f"replies-{kind}", server=url, **options)
            replies, drafts = replies_of(folder / f"replies-{kind}"), recorded(folder / f"{kind}.jsonl")
            found[kind] = SimpleNamespace(
                head=report["head"], url=url, replies=replies, drafts=drafts, folder=folder
            )
        yield found


@pytest.mark.parametrize("kind", DRAFTS)
def test_vllms_drafts_are_ours_token_for_token(served, tensors, target, kind):
    head, model, own = read_head(served[kind].head, tensors).build(tensors), tiny.load(target), served[kind]
    spec, weights, (k, changes) = head.spec, head.state_dict(), DRAFTS[kind]
    assert spec == replace(spec, **changes) and spec.attention.num_key_value_heads > 1
    ours = our_rounds(head, model, own.replies, k)
    assert sum(len(row["reply"]) for row in own.replies) > 120
    assert ours and [each for each in ours if each not in own.drafts] == []

    # The comparison notices each feature.
    first_norm = {"layers.1.self_attn.k_norm.weight": weights["layers.0.self_attn.k_norm.weight"]}
    for other_spec, other_weights in [
        ({"rope": replace(YARN, factor=4.0)}, {}),
        ({"sliding_window": 18}, {}),
        ({"causal_layers": () if spec.causal_layers else (0,)}, {}),
        ({}, first_norm),
        *[({}, {"mask_embedding": head.embedding[spec.mask_token_id]})] * spec.own_mask,
    ]:
        other = head.around(
            replace(spec, **other_spec), weights | other_weights, head.embedding, head.draft_ids
        )
        assert not all(own.drafts.issuperset(our_rounds(other, model, [row], k)) for row in own.replies)


@pytest.mark.parametrize("kind", DRAFTS)
def test_greedy_replies_are_unchanged(served, target, kind):
    model, replies = tiny.load(target), served[kind].replies
    assert len(replies) == 12 and all(
        row["reply"] == tiny.greedy(model, row["prompt"], 32) for row in replies
    )


@pytest.mark.parametrize(("kind", "temperature"), [("dflash", 0), ("dflash", 0.2), ("dspark", 0)])
def test_vllm_counts_the_rounds_that_eval_predicts(served, options, kind, temperature):
    """The server's k is taken, whatever the command's is."""
    own = served[kind]
    result = eagle_train.evaluate(own.head, server=own.url, temperature=temperature, k=5, **options)
    assert result["server"]["rounds"] == result["rounds"] and result["k"] == DRAFTS[kind][0]
    assert result["acceptance_length"] > (1.03 if temperature else 1.1) and not codes(result, "error")


@pytest.mark.parametrize("kind", DRAFTS)
def test_a_deployed_draft_is_served_token_for_token(served, tensors, target, options, tmp_path, kind):
    """It has other weights, another vocabulary and another mask embedding. This changes the server, so it is last."""
    own, (k, changes) = served[kind], DRAFTS[kind]
    other = write_random(tmp_path / "head", tensors, {"kind": kind}, seed=1, **changes)
    settings = {"deploy.interval": 0, "deploy.prompt": "bike"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "fault", lambda *_: None)  # A random draft is never right.
        assert eagle_train.deploy(other, server=own.url, settings=settings)["deployed"]
    (own.folder / f"{kind}.jsonl").unlink()
    eagle_train.regenerate(out=tmp_path / "replies", server=own.url, limit=4, **options)
    ours = our_rounds(
        read_head(other, tensors).build(tensors), tiny.load(target), replies_of(tmp_path / "replies"), k
    )
    assert len(ours) > 30 and recorded(own.folder / f"{kind}.jsonl").issuperset(ours)
