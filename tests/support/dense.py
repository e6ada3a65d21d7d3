"""The oracle: the engines' arithmetic for one sample, on every row at every step, with dense masks.

It shares no code with the package. Its rope is transformers'.
"""

import math
from functools import cache

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


@cache
def _rotary(spec, width):
    rope = {key: value for key, value in spec.rope.parameters().items() if key != "partial_rotary_factor"}
    config = LlamaConfig(
        head_dim=width, rope_parameters=rope, max_position_embeddings=spec.max_position_embeddings
    )
    return LlamaRotaryEmbedding(config)


def rotate(x, positions, spec, adjacent):
    width = int(x.shape[-1] * spec.rope.partial_rotary_factor)
    cos, sin = (
        t[0, :, None, : width // 2].double() for t in _rotary(spec, width)(torch.zeros(1), positions[None])
    )
    first, second = (
        (slice(0, width, 2), slice(1, width, 2))
        if adjacent
        else (slice(width // 2), slice(width // 2, width))
    )
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def dense_logits(spec, weights, *inputs):
    return dense_states(spec, weights, *inputs) @ weights["lm_head.weight"].T


def dense_states(spec, weights, embedding, tokens, aux, steps):
    """[steps, rows, H], as the output layer gets them. Row t of step j predicts token t + j + 2."""

    def norm(x, name):
        return weights[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + spec.rms_norm_eps).sqrt()

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def project(x, at, name):
        n, shape = spec.num_attention_heads, spec.attention
        if not spec.latent:
            q, k, v = (linear(x, f"{name}.{part}_proj").view(len(x), -1, shape.head_dim) for part in "qkv")
            k, v = (
                t.repeat_interleave(n // shape.num_key_value_heads, 1)
                for t in (rotate(k, at, spec, False), v)
            )
            return rotate(q, at, spec, False) / math.sqrt(shape.head_dim), k, v
        plain, rank = shape.qk_nope_head_dim, shape.kv_lora_rank
        if shape.q_lora_rank:
            q = linear(norm(linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm"), f"{name}.q_b_proj")
        else:
            q = linear(x, f"{name}.q_proj")
        q, c = q.view(len(x), n, -1), linear(x, f"{name}.kv_a_proj_with_mqa")
        kv = linear(norm(c[:, :rank], f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj").view(len(x), n, -1)
        q = torch.cat([q[..., :plain], rotate(q[..., plain:], at, spec, True)], -1)
        k = torch.cat([kv[..., :plain], rotate(c[:, None, rank:], at, spec, True).expand(-1, n, -1)], -1)
        gain = 1 + 0.1 * (spec.rope.mscale_all_dim or 0) * math.log(spec.rope.factor or 1)
        return q * gain**2 / math.sqrt(q.shape[-1]), k, kv[..., plain:]

    rows = torch.arange(len(aux))
    if spec.norm_before_fc:
        aux = norm(aux, "input_norm")
    if spec.fc_norm:
        aux = torch.cat(
            [norm(part, f"fc_norm.{j}") for j, part in enumerate(aux.chunk(len(spec.aux_layers), -1))], -1
        )
    h, caches, states = linear(aux, "fc"), [([], []) for _ in range(spec.num_hidden_layers)], []
    for step in range(steps):
        embeds = embedding[tokens[(rows + step + 1).clamp(max=len(tokens) - 1)]]
        distance = rows[:, None] - rows
        visible = (distance >= 0) & (distance + step < (spec.sliding_window or math.inf))
        mask = torch.cat([visible] + [distance == 0] * step, 1)
        for index, (keys, values) in enumerate(caches):
            layer = f"layers.{index}"
            if index == 0:
                g = norm(h, f"{layer}.hidden_norm")
                x, r = (
                    torch.cat([norm(embeds, f"{layer}.input_layernorm"), g], -1),
                    g if spec.norm_before_residual else h,
                )
            else:
                x = norm(r, f"{layer}.input_layernorm")
            q, k, v = project(x, rows + step, f"{layer}.self_attn")
            keys.append(k)
            values.append(v)
            scores = torch.einsum("rnd,jnd->nrj", q, torch.cat(keys)).masked_fill(~mask, -math.inf)
            attended = torch.einsum("nrj,jnd->rnd", scores.softmax(-1), torch.cat(values))
            r = r + linear(attended.flatten(1), f"{layer}.self_attn.o_proj")
            u = norm(r, f"{layer}.post_attention_layernorm")
            gate = linear(u, f"{layer}.mlp.gate_proj")
            r = r + linear(
                gate * gate.sigmoid() * linear(u, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
            )
        states.append(norm(r, "norm"))
        h = norm(r, "norm") if spec.norm_output else r
    return torch.stack(states)


def cross_entropy(q, draft_ids, output_layer, sample, index):
    """The teacher is a softmax over the whole vocabulary, or the listed tokens and one bucket for the rest."""
    if sample.final is not None:
        return -((output_layer @ sample.final[index]).softmax(-1)[draft_ids] * q.log()).sum()
    top = dict(zip(sample.top_ids[index].tolist(), sample.top_logprobs[index].exp(), strict=True))
    listed = {draft_ids.index(token): p for token, p in top.items() if token in draft_ids}
    loss = -sum(p * q[row].log() for row, p in listed.items())
    return loss - (1 - sum(top.values())) * (q.sum() - q[list(listed)].sum()).log()


def dense_loss(head, output_layer, sample, steps, decay, state_loss=0):
    tokens, first = sample.tokens, sample.prompt_length
    states = dense_states(
        head.spec, dict(head.named_parameters()), head.embedding, tokens, torch.cat(sample.aux), steps
    )
    logits, total, draft_ids = states @ head.lm_head.weight.T, 0, head.draft_ids.tolist()
    for step in range(steps):
        for row in range(first - 1, len(tokens) - 2 - step):
            q, reply_index = logits[step, row].softmax(-1), row + step + 2 - first
            loss = cross_entropy(q, draft_ids, output_layer, sample, reply_index)
            if sample.final is not None:
                final = sample.final[reply_index]
                loss = loss + state_loss * (torch.dist(states[step, row], final) / final.norm()) ** 2
            total = total + loss * decay**step
    return total / sum(decay**step for step in range(steps))
