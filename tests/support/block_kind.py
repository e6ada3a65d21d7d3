"""A second kind of draft, as unlike EAGLE-3 as the seam allows. No engine serves it, and it drafts no trees.

Like an MTP layer, it reads the target's final state on every row. Like a block draft, it has several layers, makes
a round's drafts in one pass, and makes other drafts at another k.
"""

from dataclasses import asdict, dataclass
from types import SimpleNamespace

import torch
from torch import nn

from eagle_train.drafts.base import Drafts, Head, HeadSpec, RowFlops
from eagle_train.drafts.interface import Kind, Output
from eagle_train.ops.loss import fused_loss
from eagle_train.ops.rope import RopeSpec
from eagle_train.records import GroupedSpec


@dataclass(frozen=True)
class BlockSpec(HeadSpec):
    kind = "mtp"  # A name that is refused until a kind takes it.


class BlockHead(Head):
    def __init__(self, spec, embedding, draft_ids):
        super().__init__(spec, embedding, draft_ids)
        width = spec.hidden_size
        self.first = nn.Linear(2 * width, 4 * width)
        self.slots = nn.Parameter(torch.randn(16, 4 * width))
        self.second = nn.Linear(4 * width, width)
        self.lm_head = nn.Linear(width, spec.draft_vocab_size, bias=False)

    def block(self, aux, tokens, k):
        """[k, rows, H]. Each slot sees the mean of the block's."""
        inputs = [nn.functional.rms_norm(x.float(), x.shape[1:]) for x in (aux, self.embedding[tokens])]
        slots = self.slots[:k] + self.slots[:k].mean(0)
        return self.second(nn.functional.silu(self.first(torch.cat(inputs, -1)) + slots[:, None]))

    def tokens(self, aux, tokens, k):
        return self.draft_ids[self.lm_head(self.block(aux, tokens, k)).argmax(-1)]

    def loss(self, batch, targets_of, hyper, kernel, row_loss):
        block = self.block(batch.aux[batch.live], batch.tokens[batch.live], hyper.unroll)
        states, labelled = (
            torch.stack([rows.roll(slot, 0) for slot, rows in enumerate(x)])
            for x in (block, batch.has_label(hyper.unroll))
        )
        loss, drafts = fused_loss(states, self.lm_head.weight, targets_of, labelled.float(), row_loss)
        right = (self.draft_ids[drafts] == batch.labels) & labelled
        return loss, torch.stack([right.sum(1), labelled.sum(1)])

    def greedy_drafts(self, batch, ks, kernel):
        return [self.tokens(batch.aux[batch.live], batch.tokens[batch.live], k) for k in ks]

    def drafter(self, k):
        def chain(aux, following, depth, temperature, generator):
            drafts = self.tokens(aux[-1:], torch.tensor(following[-1:]), k).flatten().tolist()
            return Drafts([following[-1], *drafts[:depth]], list(range(-1, depth)))

        return SimpleNamespace(chain=chain)

    def weights_read(self, k):
        return sum(weight.numel() for weight in self.parameters())

    def step_bytes(self, hyper, shape, size, on_gpu):
        return 32 * size * hyper.unroll * shape.live * self.spec.hidden_size

    def row_flops(self, hyper):
        return RowFlops(row=0, live=6 * hyper.unroll * self.weights_read(1))


class Block(Kind):
    title, article, head = "Block", "a", BlockHead
    reads_final_state = True

    def output(self, spec):
        return Output.ALWAYS_BORROWED

    def design(self, settings, target, vllm, old):
        width, tokens, last = target.hidden_size, target.vocab_size, target.num_hidden_layers
        sizes = width, width, 1, GroupedSpec(1, width), target.rope, target.context, tokens, tokens, width
        return old or BlockSpec(*sizes, aux_layers=(last,))

    def new_weights(self, spec, target, draft_ids, hyper, samples):
        torch.manual_seed(hyper.seed)
        weights = BlockHead(spec, target.embedding, draft_ids).state_dict()
        return weights | {"lm_head.weight": target.output_rows(draft_ids)}

    def recognises(self, config):
        return config.get("model_type") == "mtp"

    def write_config(self, spec, layout, target, architecture):
        return {"model_type": "mtp", "spec": asdict(spec)}

    def read_config(self, config, target, where):
        given = config["spec"]
        parts = {"attention": GroupedSpec(**given["attention"]), "rope": RopeSpec(**given["rope"])}
        return BlockSpec(**given | parts | {"aux_layers": tuple(given["aux_layers"])})
