import gc
import logging
import os
import secrets
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

# The oracles are exact in float32. `scripts/check_gpu.py` tests a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["EAGLE_TRAIN_DEPLOY_KEY"] = secrets.token_hex(16)
QUICK_START = str(Path(__file__).parent / "support/quick_start")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), QUICK_START]))
QUICK_FOLDERS = {"cli", "drafts", "engines", "hub", "ops", "recipe", "speed", "store", "target", "traffic"}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with many tests go first. The quick ones go last, to keep all workers busy while a slow file ends."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.parent.name in QUICK_FOLDERS, -counts[item.path], item.path))


def pytest_runtest_setup():
    """Each stage of a run collects garbage. It need not walk the libraries, nor what earlier tests have kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _messages_reach_caplog():
    """The command line takes the logger over for the rest of its process."""
    log = logging.getLogger("eagle_train")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture
def asked(monkeypatch):
    """The keys of the requests that reach the teacher in this process."""
    from eagle_train.teacher.embedded import EmbeddedTeacher

    keys, generate = [], EmbeddedTeacher.generate
    monkeypatch.setattr(
        EmbeddedTeacher,
        "generate",
        lambda self, requests: generate(self, (keys.append(r.key) or r for r in requests)),
    )
    return keys


@pytest.fixture(scope="session")
def families():
    if not (shared := os.environ.get("EAGLE_TRAIN_SHARED")):
        pytest.skip("EAGLE_TRAIN_SHARED is not set")
    return Path(shared, "families")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    from tests.support import tiny

    return tiny.save_llama(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def traffic(tmp_path_factory):
    from tests.support import tiny

    return tiny.write_traffic(tmp_path_factory.mktemp("traffic") / "chat.jsonl", tiny.conversations(60))


@pytest.fixture(scope="session")
def run(tmp_path_factory, target, traffic):
    """A finished small run. Tests must not change it."""
    import eagle_train
    from tests.support.runs import SMALL

    folder = tmp_path_factory.mktemp("run")
    eagle_train.distill(target=target, traffic=traffic, out=folder, settings=SMALL)
    return folder


@pytest.fixture(scope="session")
def long_run(tmp_path_factory, target):
    """A run with enough data for a head whose drafts are often right, on a reduced vocabulary."""
    import eagle_train
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("long")
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(500, seed=1))
    settings = {"head.draft_vocab_size": 200, "train.eval_every": 1000, "train.batch_tokens": 256}
    eagle_train.distill(target=target, traffic=traffic, out=folder / "run", max_tokens=40, settings=settings)
    return folder / "run"


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, long_run):
    """`long_run`, or a run of another kind on its states. Each is made when it is first asked for."""
    import eagle_train

    @cache
    def made(kind):
        folder = tmp_path_factory.mktemp(kind)
        eagle_train.distill(from_run=long_run, out=folder, epochs=3, settings={"head.kind": kind})
        return folder

    return lambda kind: long_run if kind == "eagle3" else made(kind)


@pytest.fixture(scope="session")
def mtp_target(tmp_path_factory):
    """A family's tiny target with an MTP layer. Tests must not change it."""
    from tests.support import mtp

    return cache(lambda family: mtp.save_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def mtp_run(tmp_path_factory, mtp_target):
    """The random MTP layer of a tiny GLM-4.5, fine-tuned at the defaults. Its traffic lies beside it."""
    import eagle_train
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("tuned")
    traffic = tiny.write_traffic(folder / "chat.jsonl", tiny.conversations(400, seed=1))
    options = {"target": mtp_target("glm4_moe"), "traffic": traffic, "max_tokens": 20}
    eagle_train.distill(out=folder / "run", settings={"head.kind": "mtp"}, **options)
    return folder / "run"
