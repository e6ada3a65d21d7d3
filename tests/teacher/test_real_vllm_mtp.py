"""A real vLLM serves MTP layers, as they are shipped and as they are exported after fine-tuning."""

import json
import os
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import eagle_train
from eagle_train.drafts.folder import read_head
from eagle_train.recipe.vllm import Vllm
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support import mtp, tiny, vllm
from tests.teacher.test_real_vllm_blocks import our_rounds

pytestmark = vllm.needs_vllm
FAMILIES = [name for name in mtp.FAMILIES if name != "glm_moe_dsa"]
"""The CPU engine has no sparse attention."""
ENGINE = vllm.SETTINGS | {
    "server.args": shlex.split(
        "--dtype float32 --enforce-eager --max-num-seqs 8 --no-enable-prefix-caching --language-model-only"
    ),
    "server.vllm_version": "0.32",
    "eval.incumbent": "ngram",
}
TUNING = {
    "head.kind": "mtp",
    "train.freeze_experts": False,
    "train.batch_tokens": 128,
    "train.eval_every": 99,
}
K, TOKENS = 3, 24


def arguments_of(report):
    words = shlex.split(report["serve_command"])
    return words[words.index("--model") :]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Qwen's linear attention has no float32 kernel there, so its targets have none. The MTP layer never has."""
    folder, found, cases = tmp_path_factory.mktemp("engines"), {}, {}
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(120, seed=1))
    rows = [row["messages"] for row in tiny.conversations(8)]
    rows[6:] = [[{"role": "system", "content": " ".join(tiny.WORDS * 2)}, row[-1]] for row in rows[6:]]
    for family in FAMILIES:
        plain = {"layer_types": ["full_attention"] * mtp.LAYERS} if "qwen" in family else {}
        target, run = mtp.save_target(folder / family, family, **plain), folder / family / "run"
        if family == "qwen3_5":
            mtp.wrap(target)
        tuned = eagle_train.distill(
            target=target, traffic=traffic, out=run, max_tokens=16, settings=ENGINE | TUNING
        )
        assert not tuned["training"]["kept_old_head"], family
        shipped = eagle_train.evaluate("mtp", from_run=run, report=folder / "r.html")
        tokenizer = transformers.AutoTokenizer.from_pretrained(target)
        prompts = [
            tokenizer.apply_chat_template(row, add_generation_prompt=True, return_dict=False) for row in rows
        ]
        for stage, report in {"shipped": shipped, "tuned": tuned}.items():
            result = folder / f"{family}-{stage}.json"
            cases[str(result)] = {"arguments": arguments_of(report), "prompts": prompts, "tokens": TOKENS}
            cases[str(result)]["then"] = tuned["head"] if stage == "shipped" else None
            found[family, stage] = SimpleNamespace(target=target, head=report["head"], result=result)
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [vllm.PYTHON, "-P", Path(mtp.__file__).with_name("mtp_in_vllm.py"), folder / "cases.json"]
    ran = subprocess.run(
        command, env=os.environ | ENGINE["server.env"], capture_output=True, text=True, check=False
    )
    assert all(each.result.exists() for each in found.values()), (ran.stdout + ran.stderr)[-9000:]
    return found


@pytest.mark.parametrize("stage", ["shipped", "tuned"])
@pytest.mark.parametrize("family", FAMILIES)
def test_vllms_drafts_are_ours_token_for_token(served, family, stage):
    own, other = (served[family, each] for each in (stage, "shipped" if stage == "tuned" else "tuned"))
    result, tensors, model = (
        json.loads(own.result.read_text()),
        read_tensors(read_target(own.target)),
        tiny.load(own.target),
    )
    replies, drafts = result["replies"], set(map(tuple, result["drafts"]))
    assert all(row["reply"] == tiny.greedy(model, row["prompt"], TOKENS, mtp.STOP_IDS) for row in replies)

    model.model.norm = torch.nn.Identity()  # The last of its states is then the one that a run stores.
    head = read_head(own.head, tensors, vllm=Vllm("0.32")).build(tensors)
    ours = our_rounds(head, model, replies, K)
    assert sum(len(row["reply"]) for row in replies) > 150
    assert ours and [each for each in ours if each not in drafts] == []

    # The comparison notices the other weights, and the other state being fed back.
    feedback = replace(head.spec, normed_feedback=not head.spec.normed_feedback)
    for wrong in (
        read_head(other.head, tensors, vllm=Vllm("0.32")).build(tensors),
        head.around(feedback, head.state_dict(), head.embedding, head.draft_ids),
    ):
        assert not drafts.issuperset(our_rounds(wrong, model, replies[:3], K))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_that_is_swapped_in_drafts_as_one_that_was_there_from_the_start(served, family):
    shipped, tuned = (json.loads(served[family, stage].result.read_text()) for stage in ("shipped", "tuned"))
    swapped, restored = shipped.pop("swapped"), shipped.pop("restored")
    assert swapped == tuned != shipped == restored
