"""One real vLLM, never restarted, takes one head after another. A head fixes the rounds of a reply, which tells
whose drafts they are."""

import json
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace

import httpx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eagle_train
from eagle_train.recipe.model import DeploySettings
from eagle_train.rollout import confirm
from eagle_train.rollout.confirm import Trial
from eagle_train.rollout.door import Declined
from eagle_train.rollout.parcel import packed
from eagle_train.rollout.servers import Rollout, doors_of
from tests.support import tiny, vllm
from tests.support.mock_server import Mock, serving
from tests.support.refreshing import LENIENT, copy_of, logs, refresh
from tests.support.runs import cli, cli_json, codes, refused, until

pytestmark = vllm.needs_vllm
WHOLE_PROMPTS = "--max-num-batched-tokens 1024"
"""Where prompts are cut into chunks by chance, vLLM's count now and then differs by a draft."""
IDLE = {"deploy.interval": 0, "deploy.prompt": "1/2 late order\n3/4 lost card\n5/6 bike price\n7/8 help"}


def changed(head, folder, change):
    weights = load_file((folder := shutil.copytree(head, folder)) / "model.safetensors")
    save_file(weights | change(weights), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def served(long_run, target, tmp_path_factory):
    """It starts with a weak head, of another vocabulary than the good one's."""
    folder = tmp_path_factory.mktemp("deploy")
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(120, seed=4))
    settings = vllm.STOCK | {
        "server.swappable": True,
        "head.draft_vocab_size": 200,
        "train.batch_tokens": 256,
    }
    settings["server.env"] = settings["server.env"] | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    report = eagle_train.distill(
        target=target, traffic=traffic, out=folder / "run", max_tokens=24, epochs=1, settings=settings
    )
    weak, good = shutil.copytree(folder / "run/head", folder / "weak"), long_run / "head"
    assert not torch.equal(*(load_file(each / "model.safetensors")["d2t"] for each in (weak, good)))
    unseen = tiny.write_traffic(folder / "unseen.jsonl", tiny.conversations(8, seed=5))
    with (
        vllm.started(folder, report["serve_command"] + f" --api-key for-clients {WHOLE_PROMPTS}") as (url,),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("VLLM_API_KEY", "for-clients")
        yield SimpleNamespace(url=url, run=folder / "run", weak=weak, good=good, target=target, unseen=unseen)


def deploy(served, head, *urls, **settings):
    return eagle_train.deploy(head, server=urls or served.url, settings=IDLE | settings)


def serves(served, head):
    options = {"target": served.target, "traffic": served.unseen, "max_tokens": 24}
    result = eagle_train.evaluate(head, server=served.url, settings={"eval.concurrency": []}, **options)
    return result["server"]["rounds"] == result["rounds"]


def start_from(served, head):
    assert deploy(served, head, **{"deploy.may_lose": 1})["deployed"]


@contextmanager
def load(served):
    """Yields the prompts and replies. A request that fails raises at the end."""
    tokenizer, over, replies = (
        transformers.AutoTokenizer.from_pretrained(served.target),
        threading.Event(),
        [],
    )
    rows = [row["messages"] for row in tiny.conversations(48, seed=6)]
    prompts = tokenizer.apply_chat_template(rows, add_generation_prompt=True, return_dict=False)

    def client(own):
        with httpx.Client(
            base_url=served.url, headers={"Authorization": "Bearer for-clients"}, timeout=120, trust_env=False
        ) as http:
            for prompt in cycle(own):
                if over.is_set():
                    return
                body = {"prompt": prompt, "max_tokens": 24, "temperature": 0, "return_token_ids": True}
                answer = http.post("/v1/completions", json=body).raise_for_status().json()
                replies.append((tuple(prompt), tuple(answer["choices"][0]["token_ids"])))

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, prompts[at::6]) for at in range(6)]
        try:
            yield replies
        finally:
            over.set()
            for each in clients:
                each.result()


@pytest.fixture
def counted(monkeypatch):
    """An interval lasts until there are so many rounds, however slow the machine is."""

    def counting(server, seconds):
        before = confirm.counters_of(server)
        until(lambda: confirm.counters_of(server).since(before).acceptance.rounds >= 400)
        return confirm.counters_of(server).since(before).acceptance

    monkeypatch.setattr(confirm, "_live", counting)


def test_the_head_that_it_started_with_is_known(served):
    assert serves(served, served.weak) and not serves(served, served.good)
    assert deploy(served, served.weak)["servers"][0]["status"] == "already served"


def test_under_load_no_request_fails_and_no_reply_changes(served, tmp_path, counted, monkeypatch):
    """A good head goes in, in many pieces. A useless one goes in too, and out again."""
    monkeypatch.setattr("eagle_train.rollout.door.PIECE_BYTES", 50_001)
    useless = changed(
        served.good, tmp_path / "useless", lambda old: {"lm_head.weight": old["lm_head.weight"].flip(0)}
    )
    with load(served) as replies:
        (better,), worse = deploy(served, served.good)["servers"], deploy(served, useless)
    assert (better["status"], better["probed"]) == ("deployed", False)
    assert better["after"]["acceptance_length"] > better["before"]["acceptance_length"]
    assert worse["servers"][0]["status"] == "rolled back" and codes(worse) == ["deploy_failed"]
    model = tiny.load(served.target)
    assert len(replies) > 100 and all(
        list(reply) == tiny.greedy(model, list(prompt), 24) for prompt, reply in set(replies)
    )
    assert serves(served, served.good)


def test_an_idle_server_is_probed_and_later_servers_are_left_alone(served, tmp_path, monkeypatch):
    start_from(served, served.good)
    useless = changed(
        served.good, tmp_path / "useless", lambda old: {"lm_head.weight": old["lm_head.weight"].flip(0)}
    )
    flags = [f"--set={key}={json.dumps(value)}" for key, value in IDLE.items()]
    twin = served.url.replace("127.0.0.1", "localhost")
    result = cli_json("deploy", useless, "--server", served.url, "--server", twin, *flags, status=1)
    assert [(row["status"], row["probed"]) for row in result["servers"]] == [("rolled back", True)]
    with packed(useless, None) as parcel, doors_of([served.url]) as first, doors_of([twin]) as second:
        rows = Rollout(parcel, DeploySettings(interval=0, prompt=IDLE["deploy.prompt"])).to(first + second)[
            "servers"
        ]
    assert [row["status"] for row in rows] == ["rolled back", "unchanged"] and serves(served, served.good)


def test_what_a_file_holds_for_the_target_never_reaches_it(served, tmp_path):
    foreign = changed(
        served.weak, tmp_path / "foreign", lambda _: {"embed_tokens.weight": torch.zeros(tiny.VOCAB, 64)}
    )
    result = deploy(served, foreign, **{"deploy.may_lose": 1})
    assert result["deployed"] and codes(result) == ["embedding"] and serves(served, served.weak)
    options = {"target": served.target, "traffic": served.unseen, "settings": {"eval.concurrency": []}}
    assert eagle_train.verify(served.weak, server=served.url, **options)["ok"]


def test_a_file_that_fails_to_load_leaves_the_old_head(served, tmp_path):
    start_from(served, served.good)
    short = changed(served.weak, tmp_path / "short", lambda old: {"norm.weight": old["norm.weight"][:9]})
    assert "norm.weight" in refused("deploy", short, "--server", served.url)
    with doors_of([served.url]) as (door,), pytest.raises(Declined, match="declined"):
        door.ask(
            "swap", upload=door.send({"model.safetensors": short / "model.safetensors"}), digest="0" * 64
        )
    assert serves(served, served.good)


@pytest.mark.parametrize("killed", [False, True], ids=["Ctrl-C", "killed"])
def test_a_deployment_that_is_stopped_is_undone(served, monkeypatch, killed):
    start_from(served, served.good)

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trial, "after", stop)
        patch.setattr(Rollout, "_put_back", (lambda *_: None) if killed else Rollout._put_back)
        deploy(served, served.weak)
    assert serves(served, served.weak if killed else served.good)
    assert deploy(served, served.good)["servers"][0]["status"] == "already served" and serves(
        served, served.good
    )


def test_no_server_is_changed_unless_all_can_take_the_head(served, long_run, tmp_path):
    start_from(served, served.weak)
    with serving(Mock(served.target)) as plain:
        result = deploy(served, served.good, served.url, plain.url)
    assert [row["status"] for row in result["servers"]] == ["unchanged", "needs a restart"]
    assert "eagle_train_door.Door" in result["servers"][1]["restart_command"] and serves(served, served.weak)

    eagle_train.train(
        from_run=long_run, out=tmp_path / "wider", epochs=0, settings={"head.draft_vocab_size": 256}
    )
    said = cli("deploy", tmp_path / "wider/head", "--server", served.url)
    assert said.exit_code == 1 and "draft_vocab_size is 200, and this head's is 256" in said.stdout
    words = shlex.split(said.stdout.splitlines()[-1])
    speculation = json.loads(words[words.index("--speculative-config") + 1])
    assert speculation == {
        "method": "eagle3",
        "model": str(tmp_path / "wider/head"),
        "num_speculative_tokens": 3,
    }
    assert str(served.target) in words and "for-clients" not in words and words.count("--middleware") == 1


def test_the_routes_take_only_their_own_key_and_their_own_files(served, monkeypatch):
    with httpx.Client(
        base_url=served.url, headers={"Authorization": "Bearer for-clients"}, trust_env=False
    ) as http:
        assert (
            http.get("/eagle-train/head/").status_code
            == http.post("/eagle-train/head/flush").status_code
            == 401
        )
        assert http.post("/collective_rpc", json={}).status_code == 404
    with doors_of([served.url]) as (door,):
        assert "for-clients" not in json.dumps(door.state)
        for query in ({"name": "other.txt"}, {"upload": "a/b"}, {"offset": -1}):
            with pytest.raises(Declined, match="no such request"):
                door.ask(
                    "piece", b"x", **{"upload": "0" * 32, "name": "model.safetensors", "offset": 0} | query
                )
        with pytest.raises(Declined, match="another deployment"):
            door.ask("keep", digest="0" * 64)
        door.state["instance"] = "another"
        with pytest.raises(Declined, match="not the server that answered before"):
            door.ask("restore")
    monkeypatch.setenv("EAGLE_TRAIN_DEPLOY_KEY", "wrong")
    assert "Set EAGLE_TRAIN_DEPLOY_KEY" in refused("deploy", served.good, "--server", served.url)


def test_a_refresh_deploys_in_the_served_shape_and_only_where_it_is_told(served, tmp_path):
    start_from(served, served.weak)
    run, given = copy_of(served.run, tmp_path), logs(tmp_path, 2, 200)
    result = refresh(run, given, LENIENT | IDLE, server=served.url, deploy=served.url)
    assert result["promoted"] and result["deployed"] and serves(served, run / "head")
    assert refresh(run, given, LENIENT | IDLE, deploy=served.url)["servers"][0]["status"] == "already served"
    refresh(run, restore=1, server=served.url)
    assert serves(served, run / "generations/2/head")
    assert refresh(run, restore=1, deploy=served.url, settings=IDLE | {"deploy.may_lose": 1})["deployed"]
    assert serves(served, served.weak)
