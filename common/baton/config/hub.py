"""Calls to the Hugging Face hub, with errors that name the cause. Its client is slow to import, so each call does."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from baton.errors import BatonError, not_found, summary, unusable

Header = dict[str, tuple[str, list[int]]]  # each tensor's dtype, as safetensors names it, and its shape


class HubUnreachable(BatonError):
    """The hub gave no answer, so a file may or may not exist."""


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


@dataclass(frozen=True)
class HubRepo:
    name: str
    kind: str  # for messages: a model or an adapter
    revision: str | None = None

    def download(self, filename: str) -> Path | None:
        """Returns None if the repo has no such file."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise self._explain(error, filename) from error
        except Exception as error:  # the HTTP client's errors have no common base with the library's
            if not isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str | None):
                return None  # the hub's cache records that it does not exist
            raise self._explain(error, filename) from error

    def is_cached(self, filename: str) -> bool:
        """Whether the hub's cache has the file, or records that it does not exist."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename, revision=self.revision) is not None

    def header(self, filename: str) -> Header | None:
        """Fetches only the start of a safetensors file. Returns None if the repo has no such file."""
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            tensors = parse_safetensors_file_metadata(self.name, filename, revision=self.revision).tensors
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.SafetensorsParsingError as error:
            raise unusable(f"{self._title}: {filename} is truncated or damaged: {summary(error)}") from error
        except Exception as error:
            raise self._explain(error, filename) from error
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    def filenames(self) -> list[str]:
        from huggingface_hub import model_info

        if is_offline():
            folder = self.cached_folder()
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        try:
            return [file.rfilename for file in model_info(self.name, revision=self.revision).siblings or []]
        except Exception as error:
            raise self._explain(error, "its list of files") from error

    def cached_folder(self) -> Path:
        """The folder with those of the revision's files that are in the hub's cache."""
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(self.name, revision=self.revision, local_files_only=True, ignore_patterns="*")
        except (OSError, errors.HFValidationError) as error:
            missing = f"revision {self.revision!r} of it" if self.revision else "it"
            problem = f"no such folder, HF_HUB_OFFLINE is set, and the hub's cache does not have {missing}"
            raise not_found(f"{self._title}: {problem}") from error
        return Path(folder)

    @property
    def _title(self) -> str:
        return f"{self.kind} {self.name!r}"

    def _explain(self, error: Exception, wanted: str) -> BatonError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            advice = "accept its terms on its page on the hub, and set HF_TOKEN to a token of that account"
            return BatonError(grpc.StatusCode.PERMISSION_DENIED, f"{self._title} is gated: {advice}")
        if isinstance(error, errors.RevisionNotFoundError):
            return not_found(f"{self._title} has no revision {self.revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = f"no such folder, and the hub has no such {self.kind}, or it is private and needs HF_TOKEN"
            return not_found(f"{self._title}: {problem}")
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
                problem = f"the hub refuses {wanted}; set HF_TOKEN to a token that may read it"
                return BatonError(grpc.StatusCode.PERMISSION_DENIED, f"{self._title}: {problem}")
        problem = f"no such folder, and fetching {wanted} from the hub failed: {summary(error)}"
        return HubUnreachable(grpc.StatusCode.UNAVAILABLE, f"{self._title}: {problem}")
