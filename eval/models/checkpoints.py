"""Resolving a model location to a checkpoint and its content digest, without loading weights."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download

from vlm_count.errors import UserError, summarize_exception
from vlm_count.hashing import compute_digest, get_file_stamp, load_or_compute

MODEL_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PROCESSOR_CONFIGS = ("tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
# Training state and hidden files: large or often rewritten, and never read during inference.
IGNORED_FILE_PATTERNS = (
    "optimizer*",
    "scheduler.*",
    "rng_state*",
    "scaler.*",
    "trainer_state.json",
    "training_args.bin",
    ".*",
)
MODEL_FILE_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"}
TENSOR_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth"}
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of precedence
TRAINING_STATE_PATTERNS = (
    *IGNORED_FILE_PATTERNS,
    "*args.bin",
    "sampler*",
    "dataloader*",
    "dl_state_dict*",
    "random_states*",
)
MIN_BYTES_TO_CACHE_HASH = 10 << 20


@dataclass(frozen=True)
class Checkpoint:
    """A full model, an adapter or a processor, in a local directory or at one commit of a Hub repository."""

    location: str  # a Hub id or a directory
    commit: str | None  # of a Hub repo
    content: str  # the commit, or a digest of the directory's files
    base: Checkpoint | None = None  # if this is an adapter
    directory: Path | None = None  # the local files of an adapter: its directory, or its Hub snapshot

    @property
    def name(self) -> str:
        """The Hub id or the directory's name. It is never a path, because results get published."""
        return self.location if self.commit else Path(self.location).resolve().name

    @property
    def full_model(self) -> Checkpoint:
        """The checkpoint that contains the full weights: this one, or an adapter's base."""
        return self if self.base is None or self.has_full_weights else self.base

    @property
    def has_full_weights(self) -> bool:
        """Whether this adapter's directory also contains the weights of a complete model."""
        return self.directory is not None and bool(_list_full_weight_files(self.directory))

    @property
    def extra_tensor_files(self) -> list[Path]:
        """The files in which a trainer saved modules that it trained along with this adapter."""
        return _list_extra_tensor_files(self.directory) if self.directory else []

    @property
    def identity(self) -> str:
        """`content`, followed by that of the base model if this is an adapter."""
        return f"{self.content}+{self.base.identity}" if self.base else self.content


def find_checkpoint(
    location: str, revision: str | None = None, configs: tuple[str, ...] = (ADAPTER_CONFIG, MODEL_CONFIG)
) -> Checkpoint:
    """Resolve a checkpoint, and its base model if it is an adapter.

    Args:
        location: A Hub id or a local directory.
        revision: A branch, tag or commit of the Hub repository.
        configs: File names, of which the checkpoint must contain one. The first match decides its type.
    """
    config_path, commit = _find_config(location, revision, configs)
    location = location if commit else str(config_path.parent)
    if config_path.name != ADAPTER_CONFIG:
        return Checkpoint(location, commit, commit or _compute_directory_digest(config_path.parent))
    directory = _download_adapter(location, commit) if commit else config_path.parent
    try:
        base = _find_base(location, config_path)
    except UserError as error:
        if not _list_full_weight_files(directory):
            raise
        raise UserError(
            f"{location} contains both full weights and an adapter, and only the base model shows whether the adapter "
            f"is merged into them. If it is merged, remove {ADAPTER_CONFIG}. {error}"
        ) from None
    content = commit or _compute_directory_digest(directory, _list_extra_tensor_files(directory))
    return Checkpoint(location, commit, content, base, directory)


def _find_config(location: str, revision: str | None, names: tuple[str, ...]) -> tuple[Path, str | None]:
    """Return the first of the files `names` that `location` has, and the commit if `location` is a Hub repo."""
    directory = Path(location).expanduser()
    if not directory.is_dir():
        path = _download_config(location, revision, names)
        return path, path.parent.name
    if revision:
        raise UserError(f"--revision is for Hub models, but {location} is a directory. Omit --revision {revision}.")
    for name in names:
        if (directory / name).is_file():
            return directory / name, None
    raise UserError(f"The directory {location} has no {names[-1]}. Pass the directory that `save_pretrained` wrote.")


def _find_base(adapter_location: str, adapter_config: Path) -> Checkpoint:
    try:
        settings = json.loads(adapter_config.read_bytes())
    except ValueError as error:
        raise UserError(f"The {ADAPTER_CONFIG} of {adapter_location} is not valid JSON: {error}") from None
    if not (location := settings.get("base_model_name_or_path")):
        raise UserError(
            f"The adapter {adapter_location} names no base model in its {ADAPTER_CONFIG}. "
            "Set base_model_name_or_path there."
        )
    try:
        config_path, commit = _find_config(location, settings.get("revision"), (ADAPTER_CONFIG, MODEL_CONFIG))
    except UserError as error:
        raise UserError(
            f"The base model of the adapter {adapter_location} cannot be opened. If it has moved, correct "
            f"base_model_name_or_path in the adapter's {ADAPTER_CONFIG}. The cause: {error}"
        ) from None
    if config_path.name == ADAPTER_CONFIG:
        raise UserError(
            f"The base model of the adapter {adapter_location} is {location}, which itself has an {ADAPTER_CONFIG}. "
            "Set base_model_name_or_path to a checkpoint that contains only the weights on which the adapter was "
            "trained."
        )
    return Checkpoint(
        location if commit else str(config_path.parent), commit, commit or _compute_directory_digest(config_path.parent)
    )


def _download_adapter(repo: str, commit: str) -> Path:
    allowed = [f"*{suffix}" for suffix in sorted(MODEL_FILE_SUFFIXES | TENSOR_SUFFIXES)]
    ignored = ["*/*", *TRAINING_STATE_PATTERNS]
    return Path(snapshot_download(repo, revision=commit, allow_patterns=allowed, ignore_patterns=ignored))


def _list_full_weight_files(directory: Path) -> list[Path]:
    """Without a config.json, a pytorch_model.bin is the state dict of the PEFT model, as older trainers saved it."""
    pickled = directory.glob("pytorch_model*.bin") if (directory / MODEL_CONFIG).is_file() else ()
    return [*directory.glob("model*.safetensors"), *(file for file in pickled if "fsdp" not in file.name)]


def _list_extra_tensor_files(directory: Path) -> list[Path]:
    files = {file for file in directory.iterdir() if file.is_file() and file.suffix in TENSOR_SUFFIXES}
    files -= set(_list_full_weight_files(directory))
    return sorted(file for file in files if not any(map(file.match, (*ADAPTER_WEIGHT_FILES, *TRAINING_STATE_PATTERNS))))


def _download_config(repo: str, revision: str | None, names: tuple[str, ...]) -> Path:
    problem = f"has no {names[-1]}"
    for name in names:
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            continue
        except errors.LocalEntryNotFoundError as error:  # offline, the next name may be in the cache
            problem = (
                f"is not a directory, and its Hub download failed ({summarize_exception(error.__cause__ or error)})"
            )
        except errors.GatedRepoError:
            raise UserError(f"{repo} is gated. Accept its terms on its Hub page, then run `hf auth login`.") from None
        except errors.RevisionNotFoundError:
            raise UserError(f"{repo} has no revision {revision!r}.") from None
        except errors.HFValidationError:  # a path, so logging in would not help
            raise UserError(f"{repo} is neither a directory nor a model on the Hub.") from None
        except errors.RepositoryNotFoundError:
            raise UserError(
                f"{repo} is neither a directory nor a model on the Hub. If it is private, run `hf auth login`."
            ) from None
    raise UserError(f"{repo} {problem}.")


def _compute_directory_digest(directory: Path, extra_files: Sequence[Path] = ()) -> str:
    files = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    hashed_files = {*extra_files, *(file for file in files if file.is_file() and file.suffix in MODEL_FILE_SUFFIXES)}
    return compute_digest(
        {
            file.name: _compute_file_digest(file)
            for file in hashed_files
            if not any(map(file.match, IGNORED_FILE_PATTERNS))
        }
    )


def _compute_file_digest(path: Path) -> str:
    def hash_file() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    is_large = path.stat().st_size > MIN_BYTES_TO_CACHE_HASH
    return (load_or_compute("file-hashes", get_file_stamp(path), hash_file) if is_large else hash_file()).hex()
