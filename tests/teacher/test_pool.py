import threading
from contextlib import closing

import pytest

from eagle_train.recipe.model import ServerSettings
from eagle_train.teacher.served.health import Health
from eagle_train.teacher.served.http import Server
from eagle_train.teacher.served.pool import run_all


def test_a_task_that_outlasts_its_failed_pass_gives_back_what_it_held():
    started, failed, released = threading.Event(), threading.Event(), threading.Event()

    def work(server, task, held):
        if task == "bad":
            started.wait(10)
            raise ValueError
        held.callback(released.set)
        started.set()
        failed.wait(10)
        yield task

    with closing(Server("http://127.0.0.1", ServerSettings())) as unused, pytest.raises(ValueError):
        list(run_all([Health(unused)], ["slow", "bad"], work, 2))
    assert not released.is_set()
    failed.set()
    assert released.wait(10)
