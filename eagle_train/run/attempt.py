"""One attempt at a run: what is on disk, under the settings of the command at hand."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from eagle_train.drafts.config import design_head, read_head_config
from eagle_train.engines.command_checks import extraction_obstacle
from eagle_train.errors import InputError
from eagle_train.recipe.model import Recipe
from eagle_train.recipe.options import Location, Locations, Options
from eagle_train.run import status
from eagle_train.run.folder import StoredRun
from eagle_train.run.incumbent import Incumbent, further_layers, run_incumbent
from eagle_train.run.sampling import sampled_target
from eagle_train.run.settings import serving_vllm, settings_of
from eagle_train.target.spec import target_of
from eagle_train.target.tensors import TargetTensors, read_tensors


class Run(StoredRun):
    """What every stage takes. Opening one changes nothing on disk."""

    def __init__(self, folder: Path, recipe: Recipe, source: StoredRun | None) -> None:
        super().__init__(folder)
        self.recipe = recipe
        self.source = source
        """The run named by `--from`."""
        self.vllm = serving_vllm(recipe, self, source)
        """The one that will serve the head."""
        first = self if self.has_replies else source
        self.as_sent = bool(first and first.ignores_served_sampling)
        """The replies so far are of a release that ignored the sampling which an engine logged."""
        target = self.copied_target(recipe) or (source and source.copied_target(recipe)) or target_of(recipe)
        self.target = sampled_target(recipe, target, first)
        try:
            self.spec = design_head(recipe.head, self.target, self.vllm)
        except InputError:
            if not (self.training_began and recipe.head == StoredRun(folder).recipe.head):
                raise
            # An earlier release read the target differently. Its head is finished as it began, and then judged.
            self.spec = read_head_config(folder / "start", self.target).spec
        self.recipe = recipe.changed(head={"kind": self.spec.kind})
        self.forgotten |= source.forgotten if source else set()

    @cached_property
    def incumbent(self) -> Incumbent | None:
        return run_incumbent(self.recipe, self.target, self.vllm, self.spec)

    @property
    def all_layers(self) -> tuple[int, ...]:
        """The head's, and the incumbent's unless a vLLM that we launch could not give them."""
        further = further_layers(self.incumbent, self.spec)
        if (
            not self.recipe.server.urls
            and self.recipe.server.launch
            and extraction_obstacle(self.recipe, self.target, further)
        ):
            return self.spec.aux_layers
        return tuple(sorted(self.spec.aux_layers + further))

    def use_server(self, url: str) -> None:
        """For the rest of this attempt. The ranks read the recipe from the run folder."""
        self.recipe = self.recipe.changed(server={"urls": [url]})
        self.state.recipe = self.recipe.model_dump(mode="json")
        self.save()


def settings_to_score(
    recipe: Location | None, options: Options, from_run: Location | None, traffic: Locations
) -> tuple[StoredRun | None, Recipe, TargetTensors]:
    """The run in `--from`, the settings, and the target's tensors, which that run may supply."""
    source = None if from_run is None else StoredRun.existing(from_run)
    settings = settings_of(recipe, options, source, traffic)
    if not source:
        return None, settings, read_tensors(sampled_target(settings, target_of(settings)))
    status.check_source(source, settings)
    return source, settings, replace(source.tensors, spec=sampled_target(settings, source.target, source))
