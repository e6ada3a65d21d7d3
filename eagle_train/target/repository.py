"""A model's files, in a folder or on the Hub, fetched one at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from eagle_train.errors import InputError, first_line
from eagle_train.files import read_json
from eagle_train.progress import waiting


@dataclass(frozen=True)
class Repository:
    name: str
    """An absolute path, or a Hub id."""
    revision: str | None = None

    @classmethod
    def at(cls, source: str | Path) -> "Repository":
        """From a folder, the `config.json` in one, or `owner/name[@revision]`."""
        path = Path(source).expanduser()
        if path.is_file() and path.name == "config.json":
            path = path.parent
        if path.is_dir():
            return cls(str(path.resolve()))
        name, _, revision = str(source).partition("@")
        if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise InputError(
                f"There is no model folder {source}", "Give a folder that holds config.json, or a Hub id."
            )
        return cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def local(self) -> bool:
        return Path(self.name).is_absolute()

    def find(self, name: str) -> Path | None:
        """The file's local path, after any download. None if the model has no such file."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{self} refers to the file {name}, outside itself", "Correct its index file.")
        if self.local:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            with waiting(f"{name} of {self} to download"):
                return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.GatedRepoError as error:
            raise InputError(f"{self} is gated", "Accept its terms on the Hub, and set HF_TOKEN.") from error
        except hub_errors.RevisionNotFoundError as error:
            raise InputError(
                f"{self.name} has no revision {self.revision}", "Check what follows the @."
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise InputError(
                f"{self} is neither a folder nor a model on the Hub",
                "Check the name. For a private model, set HF_TOKEN.",
            ) from error
        except (hub_errors.HfHubHTTPError, OSError) as error:
            # Offline, a file that was never downloaded looks the same as one that does not exist.
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and self._is_cached():
                return None
            raise InputError(
                f"{self} is not a folder, and the Hub did not supply it ({first_line(error.__cause__ or error)})",
                "Check the name, the network and HF_TOKEN, or give a local folder.",
            ) from error

    def _is_cached(self) -> bool:
        config = huggingface_hub.try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        return isinstance(config, str)

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise InputError(
                f"{self} has no {name}", "Check that it is the right model, and that it is complete."
            )
        return path

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        path = self.find(name) if optional else self.require(name)
        return read_json(path, "Restore the file.") if path else {}
