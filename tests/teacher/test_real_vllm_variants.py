"""An MLA head, and the stock connector, each in a real vLLM of its own."""

import pytest
import torch
import transformers

import eagle_train
from eagle_train.errors import InputError
from eagle_train.run.folder import StoredRun
from tests.support import tiny, vllm

pytestmark = vllm.needs_vllm


def test_vllm_serves_an_mla_head_as_predicted(traffic, tmp_path):
    # vLLM's CPU kernel has only DeepSeek's sizes.
    latent = {
        "q_lora_rank": 64,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    dense = {
        "first_k_dense_replace": 9,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    yarn = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
    sizes = tiny.COMMON | {"num_hidden_layers": 5, "num_key_value_heads": 2, "initializer_range": 0.05}
    config = transformers.DeepseekV3Config(
        **sizes, **latent, **dense, rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}
    )
    torch.manual_seed(0)
    target = tiny.save_model(tmp_path / "target", transformers.DeepseekV3ForCausalLM(config), stop_ids=[2])
    settings = vllm.SETTINGS | {
        "server.args": ["--dtype", "float32", "--enforce-eager"],
        "eval.concurrency": [],
    }
    training = {"head.attention": "mla", "train.batch_tokens": 128, "train.eval_every": 99}
    options = {"target": target, "traffic": traffic, "max_tokens": 40}
    report = eagle_train.distill(out=tmp_path / "run", settings=settings | training, **options)
    with vllm.started(tmp_path, report["serve_command"]) as urls:
        result = eagle_train.evaluate(report["head"], server=urls, limit=10, settings=settings, **options)
    assert result["server"]["rounds"] == result["rounds"] and result["acceptance_length"] > 1.2


def test_the_stock_connector_gives_the_same_states(run, target, traffic, tmp_path):
    line = eagle_train.plan(target=target, settings=vllm.SETTINGS)["extraction_command"]
    for ours, stock in {
        "ChunkedStatesConnector": "ExampleHiddenStatesConnector",
        '"kv_connector_module_path": "eagle_train_connector", ': "",
        "cpu_sampling.Mended": "cpu_streams.StoodIn",
        "/dev/shm/eagle-train-states": str(tmp_path / "states"),
    }.items():
        assert ours in line
        line = line.replace(ours, stock)
    options = {"target": target, "traffic": traffic, "limit": 10, "max_tokens": 24}
    with vllm.started(tmp_path, line) as urls:
        eagle_train.capture(out=tmp_path / "run", server=urls, **options)
        with pytest.raises(InputError, match="not those of the layers"):
            eagle_train.capture(
                out=tmp_path / "other", server=urls, settings={"head.aux_layers": [2, 3, 5]}, **options
            )
    served, embedded = StoredRun(tmp_path / "run").store, StoredRun(run).store
    own = [row.key for row in StoredRun(tmp_path / "run").index.own]
    assert len(own) == 10 < len(served) and not list((tmp_path / "states").iterdir())
    for key in own:
        ours, theirs = served.read(key), embedded.read(key)
        torch.testing.assert_close(
            (torch.cat(ours.aux), ours.final), (torch.cat(theirs.aux), theirs.final), atol=1e-4, rtol=2**-7
        )
