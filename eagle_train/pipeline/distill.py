"""`distill`, and the commands that stop after one of its stages."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from eagle_train.assess.report.scripts import script_of
from eagle_train.errors import InputError
from eagle_train.hub.upload import check_access
from eagle_train.pipeline import finish
from eagle_train.pipeline.briefing import brief
from eagle_train.pipeline.capacity import refuse_what_cannot_fit
from eagle_train.pipeline.data import DataStages, data_summary
from eagle_train.pipeline.engine import for_any_engine
from eagle_train.pipeline.fit import schedule_of
from eagle_train.pipeline.launch import check_compute, streams_from_a_launched_server, trainer
from eagle_train.pipeline.options import Location, Locations, Options, listed
from eagle_train.pipeline.prepare import prepare
from eagle_train.pipeline.push import publish
from eagle_train.pipeline.run import Row, Run, locked
from eagle_train.pipeline.sampling import temperature_of
from eagle_train.pipeline.session import Session, settings_of
from eagle_train.processes import release_memory
from eagle_train.records import Finding, Request
from eagle_train.teacher.served.managed import managed_server
from eagle_train.traffic import Traffic, open_traffic

Stage = Literal["regenerate", "capture", "train", "report"]


class _Requests:
    """The traffic and then the replay, without forgotten conversations, and each request once."""

    def __init__(self, sources: list[Traffic], forgotten: set[str]) -> None:
        self.sources, self.forgotten = sources, forgotten

    def _tagged(self) -> Iterator[tuple[Request, bool]]:
        seen = set(self.forgotten)
        for index, source in enumerate(self.sources):
            for request in source.requests():
                if request.key not in seen and request.conversation not in self.forgotten:
                    seen.add(request.key)
                    yield request, index > 0

    def __call__(self) -> Iterator[Request]:
        return (request for request, _ in self._tagged())

    def rows(self, session: Session) -> list[Row]:
        temperature = partial(temperature_of, recipe=session.recipe, target=session.target)
        return [
            Row(r.key, r.conversation, r.split, r.weight, replay, r.source, script_of(r), temperature(r))
            for r, replay in self._tagged()
        ]


def _run(
    stage: Stage,
    recipe: Location | None,
    out: Location,
    traffic: Locations,
    replay: Locations,
    from_run: Location | None,
    options: Options,
) -> dict[str, Any]:
    folder = Path(out).expanduser().resolve()
    source = None if from_run is None else Run.existing(from_run)
    if source and source.folder == folder:
        raise InputError(
            "--from and --out name the same folder", "Give a new --out, or leave out --from to resume."
        )
    if not listed(traffic) and (not source or listed(replay) or options.get("limit")):
        raise InputError(
            "No traffic was given", "Pass --traffic PATH, or only --from RUN to train on that run's data."
        )
    settings = settings_of(recipe, options, source, traffic)
    training = stage in ("train", "report")
    if training:
        check_compute(settings)
    if stage == "report" and settings.hub.repo:
        check_access(settings.hub)

    with ExitStack() as stack:
        if (fit := stack.enter_context(trainer(folder))) is None:
            return {}
        run = stack.enter_context(locked(folder))
        session = Session.open(run, settings, source)
        paths = [part for part in (listed(traffic), listed(replay)) if part]
        opened = partial(open_traffic, settings=settings.traffic, hold_out=True, as_sent=session.as_sent)
        sources = [stack.enter_context(opened(part)) for part in paths]
        requests = _Requests(sources, session.forgotten)
        inherited = [row for row in source.rows if row.key not in session.forgotten] if source else []
        rows = session.adopt(requests.rows(session) if sources else inherited)
        if rows != run.rows or not (folder / "head").exists():
            wanted = {row.key for row in rows} - session.stored()
            brief(session, rows, asks=bool(wanted), training=training)
            fresh = (request for request in requests() if request.key in wanted)
            refuse_what_cannot_fit(session, fresh, states=stage != "regenerate", training=training)
        session.begin(rows)
        summary = sources[0].summary if sources else None

        if not (folder / "report.json").exists():
            if training and streams_from_a_launched_server(settings):
                url = managed_server(settings, session.target, session.head.aux_layers, folder)
                session.use_server(stack.enter_context(url))
            DataStages(session, requests if sources else None, states=stage != "regenerate").complete()
        if not training:
            return {"run": str(folder), "traffic": summary, "data": data_summary(run)}
        if not (folder / "head").exists():
            if not run.training_began:
                prepare(session)
            session.tensors.release()
            release_memory()
            if steps := len(schedule_of(run, session.head)[1]):
                fit(run)
                release_memory()
            finish.export_best(session, steps)
        if stage == "train":
            return {
                "run": str(folder),
                "head": str(folder / "head"),
                "data": data_summary(run),
                "training": finish.training_summary(session),
            }
        report = finish.current_report(session, summary)
        if settings.hub.repo:
            findings = for_any_engine([Finding(**found) for found in report["findings"]], session.vllm)
            report["hub"] = publish(folder / "head", settings, session.target, list(map(asdict, findings)))
        return report


def distill(
    recipe: Location | None = None,
    *,
    out: Location,
    traffic: Locations = (),
    replay: Locations = (),
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Turn traffic into a head at `out/head`, and return the report. Calling it again resumes."""
    return _run("report", recipe, out, traffic, replay, from_run, options)


def regenerate(
    recipe: Location | None = None,
    *,
    out: Location,
    traffic: Locations = (),
    replay: Locations = (),
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """As `distill`, stopping once every request has its reply."""
    return _run("regenerate", recipe, out, traffic, replay, from_run, options)


def capture(
    recipe: Location | None = None,
    *,
    out: Location,
    traffic: Locations = (),
    replay: Locations = (),
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """As `distill`, stopping once every reply has its states."""
    return _run("capture", recipe, out, traffic, replay, from_run, options)


def train(
    recipe: Location | None = None,
    *,
    out: Location,
    traffic: Locations = (),
    replay: Locations = (),
    from_run: Location | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """As `distill`, stopping once the head is exported."""
    return _run("train", recipe, out, traffic, replay, from_run, options)
