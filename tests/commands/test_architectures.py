"""`distill` and the runtime on a tiny random model of each architecture."""

import pytest
import torch
import transformers as hf

import eagle_train
from eagle_train.run.folder import StoredRun
from tests.support import tiny
from tests.support.runs import replies_of

BASE = tiny.COMMON | {"num_hidden_layers": 4}
YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LATENT = BASE | {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
DEEPSEEK = (
    LATENT | EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
)
DEEPSEEK_YARN = DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
VISION = {"hidden_size": 16, "intermediate_size": 16}


def kimi():
    vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Kimi_K25Config(
        text_config=DEEPSEEK_YARN | {"model_type": "deepseek_v3"},
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    return hf.Kimi_K25ForConditionalGeneration(config)


def qwen3_5():
    text = BASE | LINEAR | {"head_dim": 32, "rope_parameters": MROPE}
    vision = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
    return hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=text, vision_config=vision))


def causal(config, **settings):
    return lambda: hf.AutoModelForCausalLM.from_config(getattr(hf, config)(**settings))


ARCHITECTURES = {
    "llama-tied": (causal("LlamaConfig", **BASE | {"tie_word_embeddings": True}), "llama"),
    "qwen3": (causal("Qwen3Config", **BASE, head_dim=16), "llama"),
    "qwen3-moe": (causal("Qwen3MoeConfig", **BASE, **EXPERTS, num_experts=4, head_dim=16), "llama"),
    "gpt-oss": (
        causal(
            "GptOssConfig",
            **BASE,
            head_dim=16,
            num_local_experts=4,
            num_experts_per_tok=2,
            sliding_window=8,
            rope_parameters=YARN | {"truncate": False},
        ),
        "llama",
    ),
    "granite": (causal("GraniteConfig", **BASE, logits_scaling=4.0), "llama"),
    "deepseek-v3": (causal("DeepseekV3Config", **DEEPSEEK_YARN), "mla"),
    "kimi-k2.5": (kimi, "llama"),
    "kimi-k2.5-mla": (kimi, "mla"),
    "glm-5.1": (
        causal("GlmMoeDsaConfig", **DEEPSEEK, index_topk=512, index_head_dim=16, index_n_heads=2),
        "mla",
    ),
    "qwen3.5": (qwen3_5, "llama"),
    "kimi-linear": (
        causal(
            "KimiLinearConfig",
            **LATENT,
            moe_intermediate_size=32,
            num_experts=4,
            num_experts_per_token=2,
            linear_head_dim=16,
            linear_num_heads=2,
            mla_use_nope=True,
            layer_types=["linear_attention"] * 3 + ["full_attention"],
        ),
        "mla",
    ),
}


@pytest.mark.parametrize(("build", "attention"), ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_distill_runs_and_the_runtime_is_lossless(tmp_path, build, attention):
    torch.manual_seed(0)
    model = build().eval()
    target = tiny.save_model(tmp_path / "target", model, stop_ids=[2])
    rows = list(tiny.conversations(6))
    traffic, out = tiny.write_traffic(tmp_path / "chat.jsonl", rows), tmp_path / "run"
    settings = {
        "head.attention": attention,
        "train.epochs": 12,
        "train.batch_tokens": 32,
        "train.eval_every": 100,
    }
    report = eagle_train.distill(target=target, traffic=traffic, out=out, max_tokens=14, settings=settings)
    assert report["runtime"]["status"] == "passed"

    run = StoredRun(out)
    for row in replies_of(out)[:2]:
        assert row["reply"] == tiny.greedy(model, row["prompt"], 14, [2])
        aux, _, _ = tiny.plain_states(model, (row["prompt"] + row["reply"])[:-1], report["aux_layers"])
        torch.testing.assert_close(
            torch.cat(run.store.read(row["key"]).aux).float(), aux, rtol=0.01, atol=1e-4
        )

    # Replies that the head has seen, so that drafts are accepted as well as rejected.
    options = {"target": target, "max_tokens": 14}
    made = [
        eagle_train.generate(out / "head", prompt=row["messages"][-1]["content"], **options)
        for row in rows[::2]
    ]
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(target)
    for row, result in zip(rows[::2], made, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, return_dict=False)
        assert result["token_ids"] == tiny.greedy(model, prompt, 14, [2])
    assert max(result["acceptance_length"] for result in made) > 1

    # Together, and as trees where the layers take a mask.
    prompts = [row["messages"][-1]["content"] for row in rows[::2]]
    recurrent = "linear_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or [])
    tree = None if recurrent or "Dsa" in type(model).__name__ else 10
    together = eagle_train.generate(out / "head", prompt=prompts, tree=tree, **options)
    assert [reply["token_ids"] for reply in together["replies"]] == [result["token_ids"] for result in made]
    if recurrent:
        with pytest.raises(eagle_train.InputError, match="cannot verify a tree"):
            eagle_train.generate(out / "head", prompt=prompts, tree=4, **options)
