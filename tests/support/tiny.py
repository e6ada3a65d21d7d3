"""Tiny random targets with a tokenizer, made on the spot, and traffic for them."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB = 320
STOP_IDS = [2, *range(306, 320)]
"""Several, so that a random model's replies end at many lengths."""
TEMPLATE = (
    "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('refused: ' ~ messages[0].content) }}{% endif %}"
    "<|start|>{{ m.role[0] }} {{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a {% if thinking %}<think>{% endif %}{% endif %}"
)
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": STOP_IDS,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
WORDS = [
    "card",
    "bike",
    "refund",
    "late",
    "order",
    "broken",
    "help",
    "price",
    "open",
    "close",
    "lost",
    "chain",
    "wheel",
    "brake",
    "light",
]


def save_tokenizer(folder, seed=None, adds_first=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if seed is not None:
        random.Random(seed).shuffle(alphabet)
    pieces = ["<|pad|>", "<|start|>", "<|end|>", *alphabet]
    pieces += [f"[{index}]" for index in range(len(pieces), VOCAB)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if adds_first:
        tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 1)])
    special = {"pad_token": "<|pad|>", "bos_token": "<|start|>", "eos_token": "<|end|>"}
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=TEMPLATE, **special
    )
    wrapped.save_pretrained(folder)


def save_model(folder, model, stop_ids=STOP_IDS):
    """Norm weights are moved off their defaults, so that a skipped or misread norm shows. The embedding is
    made large, so that replies vary and yet can be learned."""
    with torch.no_grad():
        embedding = model.get_input_embeddings().weight
        if embedding is not getattr(model.get_output_embeddings(), "weight", None):
            embedding *= 24
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = stop_ids
    model.save_pretrained(folder)
    # Greedy replies have an exact oracle. transformers refuses to save a temperature of 0 itself.
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"temperature": 0.0}))
    save_tokenizer(folder)
    return folder


def save_llama(folder, seed=0, **config):
    torch.manual_seed(seed)
    return save_model(folder, transformers.LlamaForCausalLM(transformers.LlamaConfig(**(COMMON | config))))


SHRUNK = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB, "head_dim": 32}
for size, keys in {
    1: "n_group topk_group depth encoder_layers",
    2: "num_attention_heads num_key_value_heads num_heads num_experts_per_tok num_experts_per_token moe_topk "
    "linear_num_value_heads linear_num_key_heads linear_num_heads index_n_heads encoder_attention_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_filters",
    8: "hidden_size_per_layer_input mamba_num_heads mamba_n_heads ssm_state_size mamba_d_state mamba_chunk_size",
    16: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "dense_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size encoder_ffn_dim "
    "q_lora_rank kv_lora_rank o_lora_rank mamba_head_dim mamba_d_head",
    32: "embed_dim d_model",
    64: "hidden_size out_hidden_size projection_hidden_size audio_hidden_size",
}.items():
    SHRUNK |= dict.fromkeys(keys.split(), size)


def shrunk(config):
    """A config dict with small sizes and at most four layers, the last of which is of the last one's kind."""
    depth, result = config.get("num_hidden_layers"), {}
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            value = shrunk(value)
        elif key == "head_dim" and (config.get("kv_lora_rank") or "mrope" in str(config)):
            pass
        elif key in SHRUNK and isinstance(value, int) and value:
            value = SHRUNK[key]
        elif key == "num_hidden_layers":
            value = min(value, 4)
        elif isinstance(value, list) and len(value) == depth and depth > 4:
            value = value[:3] + value[-1:]
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = 0
        result[key] = value
    result.pop("per_layer_config", None)
    return result


def of_class(name, outer=None, **text):
    """A seeded tiny model from transformers' default config, with these settings in its text part."""
    model_class = getattr(transformers, name)
    config = shrunk(model_class.config_class().to_dict())
    config.get("text_config", config).update(text)
    for key, value in (outer or {}).items():
        config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    torch.manual_seed(0)
    return model_class(model_class.config_class.from_dict(config)).eval()


def conversations(count, seed=0):
    chance = random.Random(seed)
    for index in range(count):
        system = [{"role": "system", "content": "Be brief and kind."}] * (index % 2)
        text = " ".join(chance.choices(WORDS, k=chance.randint(1, 4)))
        yield {
            "id": f"c{seed}-{index}",
            "messages": [*system, {"role": "user", "content": f"{seed}/{index} {text}"}],
        }


def sessions(count, turns=4):
    """Agents' histories: each assistant turn gives a request whose prompt extends the one before."""
    chance = random.Random(0)
    for index in range(count):
        messages = [{"role": "system", "content": f"{index} " + " ".join(chance.choices(WORDS, k=20))}]
        for turn in range(turns):
            messages.append({"role": "user", "content": f"{index}/{turn} {chance.choice(WORDS)}"})
            messages.append({"role": "assistant", "content": chance.choice(WORDS)})
        yield {"id": f"s{index}", "messages": messages}


def write_traffic(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model, prompt, limit, stop_ids=STOP_IDS):
    """The plainest decoding: a whole forward pass for each token, and no cache."""
    reply = []
    while len(reply) < limit and not (reply and reply[-1] in stop_ids):
        reply.append(
            int(model(input_ids=torch.tensor([prompt + reply]), use_cache=False).logits[0, -1].argmax())
        )
    return reply


@torch.no_grad()
def plain_states(model, tokens, layers):
    """Aux states, final states and logits of one plain forward pass."""
    out = model(input_ids=torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    return (
        torch.cat([out.hidden_states[layer][0] for layer in layers], -1),
        out.hidden_states[-1][0],
        out.logits[0],
    )
