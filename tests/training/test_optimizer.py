import pytest
import torch

from eagle_train.records import Hyperparameters
from eagle_train.training.optimizer import HeadOptimizer, Partition, orthogonalised


def trained(make, shape):
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(shape))
    start, optimizer = parameter.detach().clone(), make(parameter)
    for count in range(1, 6):
        parameter.grad = torch.randn(shape)
        if isinstance(optimizer, HeadOptimizer):
            optimizer.schedule(0.01, count)
        optimizer.step()
    return parameter.detach() - start


def ours(name, **settings):
    return lambda p: HeadOptimizer(
        {name: p}, {name} - {"lm_head.weight"}, Hyperparameters(weight_decay=0.1, **settings), Partition()
    )


@pytest.mark.parametrize(("name", "kind"), [("fc.weight", "adamw"), ("lm_head.weight", "muon")])
def test_adamw_equals_torchs(name, kind):
    want = trained(lambda p: torch.optim.AdamW([p], 0.01, (0.9, 0.95), weight_decay=0.1), (8, 12))
    torch.testing.assert_close(trained(ours(name, optimizer=kind), (8, 12)), want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("shape", "momentum"), [((16, 48), 0.95), ((48, 16), 0.95), ((16, 48), 0.5)])
def test_muon_equals_torchs_within_its_bfloat16(shape, momentum):
    want = trained(
        lambda p: torch.optim.Muon(
            [p], 0.01, weight_decay=0.1, momentum=momentum, adjust_lr_fn="match_rms_adamw"
        ),
        shape,
    )
    assert (trained(ours("fc.weight", momentum=momentum), shape) - want).norm() < 0.03 * want.norm()


def test_orthogonalising_flattens_the_spectrum():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalised(torch.randn(256, 400) * torch.logspace(0, 1, 400)))
    assert values.min() > 0.6 and values.max() < 1.25
