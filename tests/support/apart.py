"""Stand-ins for two machines: mount namespaces, each with a /dev/shm of its own and some folders hidden."""

import shlex
import subprocess
from pathlib import Path

import pytest

UNSHARE = "unshare", "--user", "--map-root-user", "--mount"


def machine(home, hidden):
    """The words to put before a command. It starts in `home`, and its /dev/shm is `home/shm`."""
    (home / "shm").mkdir(parents=True, exist_ok=True)
    steps = [["mount", "--bind", home / "shm", "/dev/shm"], ["cd", home]]
    steps += [["mount", "-t", "tmpfs", "hidden", folder] for folder in hidden]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return [*UNSHARE, "sh", "-c", f'{script} && exec "$@"', "sh"]


def seen_by(pid, path):
    return Path(f"/proc/{pid}/root{path}").exists()


def require_namespaces():
    if subprocess.run(shlex.join([*UNSHARE, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("this system gives no mount namespaces")
