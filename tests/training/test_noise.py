from dataclasses import replace

import pytest
import torch

from eagle_train.drafts.packing import pack
from eagle_train.training.noise import add_noise
from tests.support.synthetic import random_tokens, sample

SAMPLES = [sample(random_tokens(400, seed), 5) for seed in (0, 1)]


def noise_on(samples, draw):
    batch = pack(samples)
    clean = batch.aux.clone()
    add_noise(batch, 3, 0.5, draw)
    return dict(zip(batch.keys, (batch.aux - clean)[batch.live].split(batch.lengths), strict=True))


def test_each_layer_gets_noise_in_proportion_to_its_own_size():
    sizes = torch.tensor([1.0, 30.0, 1000.0])
    aux = torch.cat(SAMPLES[0].aux).sign() * sizes.repeat_interleave(16)
    member = replace(SAMPLES[0], aux=(aux.clone(),))
    (noise,) = noise_on([member], 0).values()
    relative = noise.view(-1, 3, 16) / sizes[:, None]
    assert relative.std((0, 2)).tolist() == pytest.approx([0.5] * 3, rel=0.05)
    assert relative.mean().abs() < 0.02 and member.aux[0].equal(aux)


def test_a_samples_noise_depends_on_the_step_and_not_on_its_neighbours():
    key = SAMPLES[1].key
    alone, later = (noise_on(SAMPLES[1:], draw)[key] for draw in (7, 8))
    assert noise_on(SAMPLES, 7)[key].equal(alone)
    for other in (later, alone.roll(1, 0)):
        assert torch.cosine_similarity(alone.flatten(), other.flatten(), 0).abs() < 0.05
