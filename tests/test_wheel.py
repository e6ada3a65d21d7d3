"""The wheel, installed away from the checkout, without the extras."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "wandb", "tensorboard", "vllm"]))
import eagle_train.cli
assert eagle_train.__file__.startswith(sys.argv.pop(1))
eagle_train.cli.main()
"""


def test_the_wheel_is_whole_and_runs_distill(target, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    for folder, place in {"eagle_train": "", "recipes": "recipes", "data": "data"}.items():
        files = (path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc")
        assert [
            path
            for path in files
            if not (site / "eagle_train" / place / path.relative_to(ROOT / folder)).exists()
        ] == []

    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_EXTRAS, site, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    distill = (
        "distill",
        "smollm2-135m",
        "--target",
        target,
        "--traffic",
        site / "eagle_train/data",
        "--limit",
        30,
    )
    done = run(*distill, "--max-tokens", 8, "--out", "run", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rounds"] > 0 and (tmp_path / "run/report.html").exists()
    refused = run(*distill, "--out", "other", "--nproc", 2)
    assert refused.returncode == 2 and "`deepspeed` extra" in refused.stderr
