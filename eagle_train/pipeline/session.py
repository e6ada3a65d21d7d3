"""Open a run for a recipe: check that its stored work matches, and take over another run's."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle_train.errors import InputError
from eagle_train.formats.vllm_versions import Vllm
from eagle_train.head.spec import HeadSpec
from eagle_train.pipeline.design import design_head
from eagle_train.pipeline.engine import serving_vllm
from eagle_train.pipeline.options import Location, Locations, Options, listed, resolve, target_of
from eagle_train.pipeline.run import Row, Run, held_out_first
from eagle_train.pipeline.sampling import as_served
from eagle_train.progress import log
from eagle_train.recipe.model import Recipe
from eagle_train.records import Finding
from eagle_train.target.repository import Repository
from eagle_train.target.sampling import greedy_defaults
from eagle_train.target.spec import STREAM_VARIABLE, TargetSpec
from eagle_train.target.tensors import TargetTensors, read_tensors


def _pinned(recipe: Recipe, source: Run | None) -> Recipe:
    """The recipe with folders as absolute paths, so that it means the same from any working directory."""
    model, init = recipe.target.model, recipe.head.init
    known = source.state["stages"]["replies"]["target.model"] if source else None
    # The target of `--from` need not exist any more.
    same = model is None or known in (model, str(Path(model).expanduser().resolve()))
    model = known if same else str(Repository.at(model or ""))
    return recipe.changed(target={"model": model}, head={"init": init and str(Repository.at(init))})


def settings_of(recipe: Location | None, options: Options, source: Run | None, traffic: Locations) -> Recipe:
    """Without a recipe, `--from` passes on its own, less what the new arguments replace."""
    base = source.reusable_recipe() if source else {}
    if options.get("init"):
        base.pop("head", None)
    if source and listed(traffic):
        base["traffic"] = base["traffic"] | {"limit": None}
    return _pinned(resolve(recipe, options, base), source)


def sampled_target(recipe: Recipe, target: TargetSpec, run: Run | None = None) -> TargetSpec:
    """With the server's sampling defaults, or with those of the replies that `run` has."""
    if run and run.has_replies:
        return replace(target, sampling=run.sampling or greedy_defaults(target.generation_config))
    return replace(target, sampling=as_served(recipe, target))


def fingerprints(recipe: Recipe, aux_layers: tuple[int, ...]) -> dict[str, dict[str, Any]]:
    """For each stage, the settings that decide its output. The rest may change between attempts."""
    target = {"target.model": recipe.target.model, "target.hf_overrides": recipe.target.hf_overrides}
    replies = target | recipe.flat("generate")
    training = recipe.flat("traffic", "head", "train") | {"eval.k": recipe.eval.k}
    del training["traffic.limit"]
    return {
        "replies": replies,
        "features": replies | {"head.aux_layers": list(aux_layers), "store.dtype": recipe.store.dtype},
        "training": training,
    }


@dataclass
class Session:
    run: Run
    recipe: Recipe
    target: TargetSpec
    head: HeadSpec
    source: Run | None
    """The run named by `--from`."""
    vllm: Vllm
    """The one that will serve the head."""
    as_sent: bool
    """The replies so far are of a release that ignored the sampling which an engine logged."""

    @classmethod
    def open(cls, run: Run, recipe: Recipe, source: Run | None) -> "Session":
        """Changes nothing on disk."""
        target = run.target(recipe) or (source and source.target(recipe)) or target_of(recipe)
        first, vllm = run if run.has_replies else source, serving_vllm(recipe, run, source)
        target, as_sent = sampled_target(recipe, target, first), bool(first and first.ignores_served_sampling)
        session = cls(run, recipe, target, design_head(recipe.head, target, vllm), source, vllm, as_sent)
        wanted, stages = session.fingerprints, run.state["stages"]
        reuse = f"Use that value, or a new --out with --from {run.folder} to reuse its"
        if len(run.journal):
            run.check(stages["replies"], wanted["replies"], "Use that value, or a new --out.")
        if len(run.store):
            run.check(run.store.fingerprint, wanted["features"], f"{reuse} replies.")
        if len(run.store) and run.store.size() > recipe.store.half_cap:
            raise InputError(
                f"{run.folder} holds {run.store.size() / 1e9:,.3g} GB of states, over half of store.max_gb",
                f"Raise it, or delete {run.store.folder} and keep the replies.",
            )
        if run.training_began:
            run.check_training(wanted["training"], f"{reuse} replies and states.")
        if source:
            source.check(
                source.state["stages"]["replies"], wanted["replies"], "Use that value, or leave out --from."
            )
            if source.has_replies and sampled_target(recipe, target, source).sampling != target.sampling:
                raise InputError(
                    f"{source.folder} and {run.folder} began with different sampling defaults",
                    "Leave out --from.",
                )
        return session

    @property
    def fingerprints(self) -> dict[str, dict[str, Any]]:
        stages = fingerprints(self.recipe, self.head.aux_layers)
        stages["features"] |= {} if self.doubts(self.run) else self._marks
        return stages

    @property
    def _marks(self) -> dict[str, Any]:
        """The server's settings that change this target's states, and that the preflight checks."""
        stream = self.target.stream(self.recipe.server.env)
        return (
            {"whole_sums": True}
            if self.target.reduces_late
            else {}
            if stream is None
            else {STREAM_VARIABLE: stream}
        )

    def doubts(self, run: Run) -> bool:
        """Whether vLLM gave its states before those settings were checked, for a target on which that went wrong."""
        unchecked = self._marks.keys() - run.store.fingerprint.keys()
        by_vllm = str(run.state.get("capture")).startswith("vLLM")
        return bool(unchecked and len(run.store) and by_vllm and self._marks.get(STREAM_VARIABLE) != 1)

    def state_findings(self) -> list[Finding]:
        fault = (
            "one rank's partial sums" if self.target.reduces_late else "without the last attention residual"
        )
        message = f"An earlier release captured this run's states, and they may be {fault}."
        fix = f"Capture them again, and train: use a new --out with --from {self.run.folder}."
        return [Finding("aux_layers", "error", message, fix)] * self.doubts(self.run)

    @cached_property
    def forgotten(self) -> set[str]:
        """Conversation ids and request keys that must stay out."""
        return {*self.run.state["forgotten"], *(self.source.state["forgotten"] if self.source else [])}

    @cached_property
    def tensors(self) -> TargetTensors:
        return self.run.tensors(self.target)

    def adopt(self, rows: list[Row]) -> list[Row]:
        """The requests that the run will have, given those of the traffic."""
        run = self.run
        if not run.training_began:
            return rows
        if not {row.key for row in run.rows} <= {row.key for row in rows}:
            raise InputError(
                f"{run.folder} was trained on requests that this traffic lacks",
                f"Give the same traffic, or more. Or use a new --out, with --from {run.folder} to reuse what matches.",
            )
        temperatures = {row.key: row.temperature for row in rows}
        run.rows = [replace(row, temperature=temperatures[row.key]) for row in run.rows]
        if set(rows) == set(run.rows):
            return run.rows
        if not (run.folder / "head").exists():
            log.warning(
                "The traffic has grown. Training first finishes without the new requests; run again to add them."
            )
            return run.rows
        return rows

    def stored(self) -> set[str]:
        """The requests that need no more disk."""
        borrowed = self.source.store.records if self.source and self._suits(self.source) else ()
        streamed = self.run.journal.entries if self.run.streams and self.run.training_began else ()
        return {*self.run.store.records, *self.run.skipped, *borrowed, *streamed}

    def _suits(self, source: Run) -> bool:
        """Whether its states are of these layers, and at least as precise as asked."""
        precise = self.recipe.store.dtype == "int8" or source.store.fingerprint.get("store.dtype") != "int8"
        alike = all(source.store.fingerprint.get(key, value) == value for key, value in self._marks.items())
        return precise and alike and not self.doubts(source) and source.has_layers(self.head.aux_layers)

    def begin(self, rows: list[Row]) -> None:
        """Record the settings and the requests, and bring in the target's tensors and any work to reuse."""
        run, source = self.run, self.source
        copied = run.target(self.recipe) is not None
        original = None if copied or (source and source.target(self.recipe)) else read_tensors(self.target)
        if run.training_began and rows != run.rows:
            log.info(
                "The traffic has grown, so training starts again. The earlier head is in %s.",
                run.set_training_aside(),
            )
        if not len(run.journal):
            run.skipped = {}
        run.rows, run.sampling = rows, None if self.as_sent else self.target.sampling
        if not self.recipe.server.vllm_version:
            run.state["vllm_version"] = self.vllm.version
        run.state |= {"recipe": self.recipe.model_dump(mode="json"), "forgotten": sorted(self.forgotten)}
        if not run.exists:
            run.save()
        if not copied and (origin := original or source):
            run.keep_target(origin)
        run.state["stages"] = self.fingerprints
        run.save()
        run.store.begin(self.fingerprints["features"], self.recipe.store.half_cap)
        if source:
            self._borrow(source)
            run.save()

    def use_server(self, url: str) -> None:
        """For the rest of this attempt. The ranks read the recipe from the run folder."""
        self.recipe = self.recipe.changed(server={"urls": [url]})
        self.run.state["recipe"] = self.recipe.model_dump(mode="json")
        self.run.save()

    def _borrow(self, source: Run) -> None:
        run = self.run
        for row in run.rows:
            if row.key in source.journal and row.key not in run.journal:
                run.journal.add(source.journal.read(row.key))
            if row.key in source.skipped and not run.training_began and row.key not in run.store:
                # Without --server, the target is left alone even for faults that may have passed.
                settled = {} if self.recipe.server.urls else {"permanent": True}
                run.skipped.setdefault(row.key, source.skipped[row.key] | settled)
        if not self._suits(source):
            log.info(
                "%s has no states that suit this run's aux layers, type and server, so only its replies are reused.",
                source.folder,
            )
        elif any(row.key in source.store and row.key not in run.store for row in run.rows):
            run.store.borrow(source.store, [row.key for row in held_out_first(run.rows)])
            for key in ("capture", "unchecked"):
                run.state.setdefault(key, source.state.get(key))
        if returned := self.forgotten & set(run.store.records):
            run.store.remove(returned)
