"""One commit to a model repository, and what to tell the user when the Hub says no."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from eagle_train.drafts.interface import Shipped
from eagle_train.drafts.kinds import SIDE_FILES, any_head, kind_in
from eagle_train.errors import EagleTrainError, HeadError, InputError, first_line
from eagle_train.progress import waiting
from eagle_train.recipe.model import HubSettings
from eagle_train.target.repository import Repository

WEIGHTS = re.compile(r"[^/]+\.safetensors(\.index\.json)?|pytorch_model[^/]*\.bin(\.index\.json)?")
"""Engines load every such file, so an earlier head's must not stay beside the new one's."""
LOG_IN = "Set HF_TOKEN to a token that may write, or run `hf auth login`."


def destination(settings: HubSettings) -> Repository:
    name, _, branch = (settings.repo or "").partition("@")
    with suppress(hub_errors.HFValidationError):
        validate_repo_id(name)
        if "/" in name and re.fullmatch(r"[\w./-]*", branch):
            return Repository(name, branch or None)
    raise InputError(
        f"{settings.repo!r} is not a Hub repository", "Write it as OWNER/NAME, or OWNER/NAME@BRANCH."
    )


@contextmanager
def _explained(repo: Repository) -> Iterator[None]:
    again = "The head is unchanged here, and a commit is whole or absent. Run the same command again."
    try:
        yield
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 401:
            raise InputError("The Hub does not accept the token", LOG_IN) from error
        if status in (403, 404):
            raise InputError(
                f"The token may not write to {repo.name}", f"Check the owner's name. {LOG_IN}"
            ) from error
        raise EagleTrainError(
            f"The Hub answered HTTP {status}: {error.server_message or 'no reason'}", again
        ) from error
    except EagleTrainError:
        raise
    except Exception as error:  # The client's HTTP library differs by release, and uploads wrap its errors.
        reason = first_line(error.__cause__ or error)
        raise EagleTrainError(f"The connection to the Hub failed ({reason})", again) from error


def _is_head(config: dict[str, Any]) -> bool:
    """A whole target has the config of its MTP layer, so only our own notes tell an export from it."""
    try:
        return not isinstance(kind_in(config, ""), Shipped) or "eagle_train" in config
    except HeadError:
        return False


def _weights_in(repo: Repository) -> list[str]:
    """Those of an earlier head. Any other model's are not ours to replace."""
    present = [
        file.rfilename for file in HfApi().model_info(repo.name, revision=repo.revision).siblings or []
    ]
    weights = [name for name in present if WEIGHTS.fullmatch(name) or name in SIDE_FILES]
    if weights and not _is_head(repo.json("config.json", optional=True)):
        raise InputError(f"{repo} holds a model that is not {any_head()}", "Choose another name.")
    return weights


def check_access(settings: HubSettings) -> bool | None:
    """Refuse now what would fail after the work. Returns whether the repository is private, or None if it is new."""
    repo = destination(settings)
    if not get_token():
        raise InputError("There is no Hub token", LOG_IN)
    with _explained(repo):
        HfApi().whoami()
        try:
            private = bool(HfApi().model_info(repo.name).private)
        except hub_errors.RepositoryNotFoundError:
            return None
        _weights_in(Repository(repo.name))
    if not private and not settings.public:
        raise InputError(
            f"{repo.name} is public", "Pass --public (hub.public in a recipe), or choose another name."
        )
    return private


def licence_of(model: str) -> str | None:
    with suppress(Exception):  # Only the card's metadata depends on it.
        licence = getattr(HfApi().model_info(model).card_data, "license", None)
        return licence if isinstance(licence, str) and licence != "other" else None
    return None


@waiting("the upload to the Hub")
def upload(
    settings: HubSettings, files: Mapping[str, Path | bytes], message: str
) -> tuple[str, bool, list[str]]:
    """The commit's URL, whether the repository is private, and the files that the commit removed."""
    repo, api, private = destination(settings), HfApi(), check_access(settings)
    with _explained(repo):
        if private is None:
            private = not settings.public
            api.create_repo(repo.name, private=private)
        if repo.revision:
            api.create_branch(repo.name, branch=repo.revision, exist_ok=True)
        stale = [name for name in _weights_in(repo) if name not in files]
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(*file) for file in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        commit = api.create_commit(repo.name, operations, commit_message=message, revision=repo.revision)
    return commit.commit_url, private, stale
