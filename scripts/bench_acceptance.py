"""Train heads on one run's states, with our trainer and with speculators 0.9.0, and score them on unseen requests.

    python scripts/bench_acceptance.py RUN --unseen FILE --out FOLDER TRIAL...

A trial is `peer:epochs=N`, `peer:seconds=N`, or `ours:` and any keys of a recipe's `train` section, such as
`ours:epochs=2,noise=0`. Each prints a line of JSON. Our seconds are the whole of `train`, validations included;
the peer's are its steps alone.
"""

import argparse
import json
import shutil
import subprocess
import time
from pathlib import Path

import torch
from torch.nn.functional import pad

import eagle_train
from eagle_train.cli.common import parse_settings
from eagle_train.drafts import vocabulary
from eagle_train.drafts.config import design_head
from eagle_train.drafts.folder import read_head
from eagle_train.records import Features
from eagle_train.run import splits
from eagle_train.run.folder import StoredRun
from eagle_train.training.scoring import score, total

HERE = Path(__file__).parent


def for_the_peer(sample: Features) -> dict:
    """The last token has no states, so it is left out."""
    final = pad(sample.final, (0, 0, sample.prompt_length - 1, 0))
    aux = torch.cat(sample.aux_rows(0, len(final)))
    return {"prompt": sample.prompt_length, "tokens": sample.tokens[:-1].clone(), "aux": aux, "final": final}


def peer(run: StoredRun, out: Path, settings: dict) -> dict:
    items, spec = splits.examples(run, "train"), design_head(run.recipe.head, run.target)
    job = settings | {
        "target": run.recipe.target.model,
        "layers": list(spec.aux_layers),
        "draft_ids": vocabulary.choose(splits.token_counts(run, items), spec.draft_vocab_size),
        "samples": [for_the_peer(run.store.read(item.key)) for item in items],
        "out": str(out / "head"),
    }
    out.mkdir()
    torch.save(job, out / "job.pt")
    python = subprocess.check_output([HERE / "setup-peer", "speculators"], text=True).strip()
    printed = subprocess.check_output([python, HERE / "trainers/peer_fit.py", out / "job.pt"], text=True)
    (out / "job.pt").unlink()
    return json.loads(printed.splitlines()[-1])


def ours(run: StoredRun, out: Path, settings: dict) -> dict:
    started = time.perf_counter()
    eagle_train.train(from_run=run.folder, out=out, settings={f"train.{k}": v for k, v in settings.items()})
    return {"epochs": StoredRun(out).start()["method"]["epochs"], "seconds": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--unseen", required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    run, unseen = StoredRun.existing(arguments.run), arguments.out / "unseen"
    eagle_train.capture(from_run=run.folder, traffic=arguments.unseen, out=unseen)
    tensors, store, k = run.tensors, StoredRun(unseen).store, run.recipe.eval.k
    assert set(store).isdisjoint(run.store), "The run has some of the unseen requests."
    for trial in arguments.trials:
        name, _, pairs = trial.partition(":")
        settings = parse_settings([pair for pair in pairs.split(",") if pair])
        out = arguments.out / trial.replace(":", "-")
        if not (out / "cost.json").exists():
            shutil.rmtree(out, ignore_errors=True)  # A trial that was cut off would be timed too short.
            cost = {"ours": ours, "peer": peer}[name](run, out, settings)
            (out / "cost.json").write_text(json.dumps(cost))
        scores = score(read_head(out / "head", tensors).build(tensors), map(store.read, store), [k])
        cost = json.loads((out / "cost.json").read_text())
        print(json.dumps({"trial": trial, "acceptance_length": total(scores, k).length} | cost), flush=True)


if __name__ == "__main__":
    main()
