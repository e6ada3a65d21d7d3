"""Find out what a server is, with one short request."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from eagle_train.errors import InputError
from eagle_train.progress import log
from eagle_train.records import Sample, Sampling
from eagle_train.target.spec import TargetSpec
from eagle_train.teacher.jobs import Job
from eagle_train.teacher.plugin.eagle_train_flight import ADDRESS_VARIABLE
from eagle_train.teacher.served.completions import complete
from eagle_train.teacher.served.counters import read_counters
from eagle_train.teacher.served.flight import Remote
from eagle_train.teacher.served.http import Fault, Server
from eagle_train.teacher.served.renderer import ServerRenderer
from eagle_train.teacher.served.states import NO_FILE, StatesFile, take

PROBE_TEXT = "Café 42: 你好! The quick way to count to ten is one, two, three,"
PROBE_TOKENS = 8


@dataclass(frozen=True)
class Probed:
    server: Server
    context: int
    sample: Sample
    """Its greedy continuation of PROBE_TEXT."""
    states: StatesFile | None
    """That sample's states, if it is an extraction server."""
    speculates: bool

    @property
    def can_skip(self) -> bool:
        return self.states is not None and self.states.layers is not None

    def file_bytes(self, tokens: int, skipped: int = 0) -> int:
        """At least the size of the file for a request: its states, its ids and a header."""
        return (tokens - skipped) * self.states.states[0].nbytes + 8 * tokens + 1024 if self.states else 0


def _find_model(server: Server, target: TargetSpec) -> int:
    """Set the name under which the server knows the target, and return its context."""
    models = server.json("/v1/models", retries=min(server.settings.retries, 2))["data"]
    wanted = PurePosixPath(target.repository.name).name.lower()
    named = [model for model in models if wanted in f"{model['id']} {model.get('root')}".lower()]
    model = (named or models)[0]
    if not named and server.model != model["id"]:
        log.warning(
            "%s calls its model %s, and the target is %s.", server.url, model["id"], target.repository
        )
    server.model = model["id"]
    return int(model.get("max_model_len") or target.context)


def _first_states(server: Server, path: Path, sample: Sample) -> StatesFile:
    """A fault here would come again with every request."""
    try:
        states = take(path, sample.tokens[:-1])
    except Fault as error:
        if str(error) == NO_FILE:
            cause = f"{server.url} writes its states to {path.parent}, and they cannot be seen from here"
            fix = (
                "Mount that folder at the same path on both machines. Or have the server send them over the network: "
                "`eagle-train plan --set server.states_port=8815` prints its command."
            )
            raise InputError(cause, fix) from None
        cause = f"The states that {server.url} writes to {path.parent} cannot be used: {error}"
        fix = "Run the server and eagle-train as one user, and check the server's log."
        raise InputError(cause, fix) from None
    if path.exists():
        cause = f"The states in {path.parent} cannot be deleted, and would fill it"
        raise InputError(cause, "Give this user write access.")
    return states


def _first_fetch(remote: Remote, sample: Sample) -> StatesFile:
    try:
        return take(remote, sample.tokens[:-1])
    except Fault as error:
        raise InputError(
            f"The states that {remote.server.url} offers at {remote.uri} cannot be fetched: {error}",
            "Open that port to this machine, and check the server's log. "
            f"If the port is forwarded from another address, give the server that one in {ADDRESS_VARIABLE}.",
        ) from None


def probe(server: Server, target: TargetSpec) -> Probed:
    try:
        context = _find_model(server, target)
        job = Job(
            "probe",
            ServerRenderer(server, target).encode(PROBE_TEXT),
            Sampling(temperature=0.0),
            PROBE_TOKENS,
            0,
        )
        completion = complete(server, job, with_states=True, ignore_eos=True)
    except (Fault, KeyError, IndexError, TypeError) as error:
        reason = error if isinstance(error, Fault) else "its answers are not vLLM's"
        raise InputError(
            f"{server.url} cannot be used: {reason}", "Check the URL, and that vLLM 0.32 to 0.36 runs there."
        ) from None
    states = None
    if isinstance(completion.states, Remote):
        states = _first_fetch(completion.states, completion.sample)
    elif completion.states:
        server.states_folder = completion.states.parent
        states = _first_states(server, completion.states, completion.sample)
    speculates = states is None and read_counters(server) is not None
    return Probed(server, min(context, target.context), completion.sample, states, speculates)
