"""The oracle for block drafts: vLLM's arithmetic for one round, with a dense mask.

It was written from vLLM's models, and shares no code with the package. Its rope is transformers'.
"""

import math

import torch

from tests.support.dense import cross_entropy, rotate


class DenseBlocks:
    """One sample. A round's anchor is the token at position `at`, and the target has states for those below it."""

    def __init__(self, head, tokens, aux):
        self.spec, self.weights = head.spec, dict(head.named_parameters())
        self.embedding, self.draft_ids, self.tokens = head.embedding, head.draft_ids, tokens
        context = self.norm(self.linear(aux, "fc"), "hidden_norm")
        self.cache = [
            self.entries(context, torch.arange(len(aux)), f"layers.{index}.self_attn")
            for index in range(self.spec.num_hidden_layers)
        ]

    def norm(self, x, name):
        size = (x.square().mean(-1, keepdim=True) + self.spec.rms_norm_eps).sqrt()
        return self.weights[f"{name}.weight"] * x / size

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def entries(self, x, positions, name):
        """Keys and values, for every query head."""
        spec, n, shape = self.spec, self.spec.num_attention_heads, self.spec.attention
        if not spec.latent:
            k, v = (self.linear(x, f"{name}.{part}_proj").view(len(x), -1, shape.head_dim) for part in "kv")
            k = rotate(self.norm(k, f"{name}.k_norm"), positions, spec, False)
            return [t.repeat_interleave(n // shape.num_key_value_heads, 1) for t in (k, v)]
        plain, rank = shape.qk_nope_head_dim, shape.kv_lora_rank
        c = self.linear(x, f"{name}.kv_a_proj_with_mqa")
        kv = self.linear(self.norm(c[:, :rank], f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj")
        kv, turned = kv.view(len(x), n, -1), rotate(c[:, None, rank:], positions, spec, True)
        return torch.cat([kv[..., :plain], turned.expand(-1, n, -1)], -1), kv[..., plain:]

    def queries(self, x, positions, name):
        """With the softmax's scale."""
        spec, n, shape = self.spec, self.spec.num_attention_heads, self.spec.attention
        if not spec.latent:
            q = self.norm(self.linear(x, f"{name}.q_proj").view(len(x), n, -1), f"{name}.q_norm")
            return rotate(q, positions, spec, False) / math.sqrt(shape.head_dim)
        q = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
        q, plain = self.linear(q, f"{name}.q_b_proj").view(len(x), n, -1), shape.qk_nope_head_dim
        q = torch.cat([q[..., :plain], rotate(q[..., plain:], positions, spec, True)], -1)
        gain = 1 + 0.1 * (spec.rope.mscale_all_dim or 0) * math.log(spec.rope.factor or 1)
        return q * gain**2 / math.sqrt(q.shape[-1])

    def states(self, at, k):
        """[k, H], as the output layer gets them. Row j predicts the token at `at` + j + 1."""
        spec = self.spec
        slots = k if spec.sample_from_anchor else k + 1
        ids = torch.tensor([int(self.tokens[at])] + [spec.mask_token_id] * (slots - 1))
        r, positions = self.embedding[ids], at + torch.arange(slots)
        if spec.own_mask:
            r = torch.where((ids == spec.mask_token_id)[:, None], self.weights["mask_embedding"], r)
        distance = positions[:, None] - torch.arange(at + slots)
        for index, cached in enumerate(self.cache):
            layer, seen = f"layers.{index}", torch.ones_like(distance, dtype=torch.bool)
            if index in spec.causal_layers:
                seen &= distance >= 0
            if index in spec.sliding_layers:
                seen &= distance.abs() < spec.sliding_window
            x, name = self.norm(r, f"{layer}.input_layernorm"), f"{layer}.self_attn"
            keys, values = (
                torch.cat([old[:at], new])
                for old, new in zip(cached, self.entries(x, positions, name), strict=True)
            )
            scores = torch.einsum("rnd,jnd->nrj", self.queries(x, positions, name), keys)
            attended = torch.einsum("nrj,jnd->rnd", scores.masked_fill(~seen, -math.inf).softmax(-1), values)
            r = r + self.linear(attended.flatten(1), f"{name}.o_proj")
            u = self.norm(r, f"{layer}.post_attention_layernorm")
            gate = self.linear(u, f"{layer}.mlp.gate_proj")
            u = gate * gate.sigmoid() * self.linear(u, f"{layer}.mlp.up_proj")
            r = r + self.linear(u, f"{layer}.mlp.down_proj")
        return self.norm(r, "norm")[-k:]

    def logits(self, state, previous):
        """[Vd], after the token `previous`."""
        logits = self.linear(state, "lm_head")
        if not self.spec.markov_rank:
            return logits
        row = self.weights["markov_head.markov_w1.weight"][previous]
        return logits + self.linear(row, "markov_head.markov_w2")

    def confidence(self, state, previous):
        """Only the confidence head learns from it."""
        if self.spec.confidence_head_with_markov:
            state = torch.cat([state, self.weights["markov_head.markov_w1.weight"][previous]])
        return self.linear(state.detach(), "confidence_head.proj").sigmoid()[0]

    def drafts(self, at, k):
        """Greedy, each after the one before."""
        picks = [int(self.tokens[at])]
        for state in self.states(at, k):
            picks.append(int(self.draft_ids[self.logits(state, picks[-1]).argmax()]))
        return picks[1:]


def dense_block_loss(head, output_layer, sample, rounds, decay, state_loss=0):
    """`rounds` are (the anchor's index in the reply, k). Returns the loss, and [2, drafts]: those right, and all."""
    spec, tokens, first, ids = head.spec, sample.tokens, sample.prompt_length, head.draft_ids.tolist()
    dense, weight = DenseBlocks(head, tokens, torch.cat(sample.aux)), (len(tokens) - first - 1) / len(rounds)
    drafts = spec.block_size - (not spec.sample_from_anchor)
    total, counts = 0, torch.zeros(2, drafts, dtype=torch.float64)
    for anchor, k in rounds:
        for step, state in enumerate(dense.states(first + anchor, k)[: len(tokens) - first - anchor - 1]):
            index = anchor + step + 1
            previous, label = tokens[first + index - 1], tokens[first + index]
            q = dense.logits(state, previous).softmax(-1)
            right, loss = ids[q.argmax()] == label, cross_entropy(q, ids, output_layer, sample, index)
            if sample.final is not None:
                final = sample.final[index]
                loss = loss + state_loss * (torch.dist(state, final) / final.norm()) ** 2
            if spec.enable_confidence_head:
                sure = dense.confidence(state, previous)
                loss = loss - 0.01 * (sure if right else 1 - sure).log()
            total = total + weight * loss
            counts[:, step] += weight * torch.tensor([right, True]).double()
    shares = (decay ** (step * min(1, 6 / max(drafts - 1, 1))) for step in range(drafts))
    return total / sum(shares), counts
