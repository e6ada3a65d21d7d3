import pytest

from eagle_train.drafts.folder import read_head
from eagle_train.recipe.model import TargetSettings
from eagle_train.target.model import TargetModel
from eagle_train.target.spec import read_target
from eagle_train.target.tensors import read_tensors
from tests.support.runs import replies_of


@pytest.fixture(scope="module", params=["eagle3", "dflash", "dspark"])
def trained(run_of, request):
    return run_of(request.param) / "head"


@pytest.fixture(scope="module")
def loaded(target, trained):
    tensors = read_tensors(read_target(target))
    head = read_head(trained, tensors).build(tensors)
    # The random target is unsure of every token, and the head learns that. A real head is far surer.
    for name, weight in head.named_parameters():
        if name in ("lm_head.weight", "markov_head.markov_w2.weight"):
            weight.data *= 8
    return TargetModel(tensors.spec, TargetSettings(), head.spec.aux_layers), head


@pytest.fixture(scope="module")
def prompts(run):
    return [row["prompt"] for row in replies_of(run)]
