"""The stored format of a tuning: a manifest beside the files of its method, in a directory or a Hub repo.

A gains file is a tuning too. Its manifest, if it has one, is in its report directory.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor

from dataset_builder.questions import build_count_question, replace_instruction
from eval.config import Settings
from eval.data.loader import SampleSet
from eval.data.schema import normalize_label
from eval.interventions.gains import read_gains
from eval.interventions.provenance import CHECKSUMS, SAMPLES, Provenance, TrainingRecord, parse_processor_args
from eval.metadata import GAINS_SUFFIX, MANIFEST_FILE, TuningMethod
from eval.models.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from eval.versioned_json import read_versioned_json, validate_content
from vlm_count.errors import UserError
from vlm_count.files import write_atomically
from vlm_count.hashing import compute_digest
from vlm_count.hub import Repo, is_repo_id
from vlm_count.names import get_public_name

FORMAT_VERSION = 1
GAINS_FILE, READOUT_FILE = f"gains{GAINS_SUFFIX}", "readout.safetensors"
REPORT_SUFFIX = ".report"  # replaces the suffix of a gains file in the name of its report directory
METHOD_FILES: dict[TuningMethod, tuple[str, ...]] = {
    "gains": (GAINS_FILE,),
    "readout": (READOUT_FILE,),
    "lora": (ADAPTER_WEIGHT_FILES[0], ADAPTER_CONFIG),
}
ADAPTER_BASE_KEY = "base_model_name_or_path"
DOWNLOAD_ATTEMPTS = 3  # a mistyped relative path is tried as a Hub id, and must fail quickly without a network
DEFAULT_LABEL = "objects"
HeldOutPair = tuple[NonNegativeInt | None, NonNegativeInt]  # the predicted count, if any, and the true count


class TunedPrompt(BaseModel, frozen=True):
    """The fields of `Settings` that made the model's inputs in a tuning."""

    system_prompt: str | None
    instruction: str | None
    processor_args: dict[str, Any]
    template_args: dict[str, Any]


class TunedDataset(BaseModel, frozen=True):
    """The name of a tuning's dataset, and the fields of `Settings` that gave its rows their labels and groups."""

    name: str | None
    columns: dict[str, str] = {}
    class_names: dict[str, str] = {}
    group_pattern: str | None = None


class Manifest(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """The content of `MANIFEST_FILE`. It holds no path and no image file name."""

    format_version: int = FORMAT_VERSION
    method: TuningMethod
    files: dict[str, str]  # a digest of each of the method's `METHOD_FILES`
    labels: dict[str, str]  # the question of each label
    prompt: TunedPrompt
    dataset: TunedDataset
    held_out: dict[str, list[HeldOutPair]]  # by label
    record: TrainingRecord
    processor: str | None = None  # the name of the `--processor` checkpoint, if there was one
    weights: str  # the base model's `weights_digest`
    weight_samples: list[list[float]] = Field(repr=False)
    weight_checksums: list[list[int]] = Field(repr=False)


@dataclass(frozen=True, eq=False)
class StoredTuning:
    """A validated tuning.

    Attributes:
        name: The name of its directory or gains file, or its Hub id. It is never a path.
        method: The method that made it.
        paths: The local path of each of the method's `METHOD_FILES`.
        provenance: The checks against its base model and its training images.
        manifest: None for a gains file without one.
    """

    name: str
    method: TuningMethod
    paths: dict[str, Path]
    provenance: Provenance
    manifest: Manifest | None

    @property
    def main_path(self) -> Path:
        """The file with the trained parameters."""
        return self.paths[METHOD_FILES[self.method][0]]

    @property
    def digest(self) -> str:
        """A digest of the trained parameters, which does not depend on their location."""
        return compute_digest([_hash_file(path) for path in self.paths.values()])

    @property
    def labels(self) -> dict[str, str]:
        """The question of each label that it was tuned on. A gains file alone records none."""
        return self.manifest.labels if self.manifest else {}

    def find_label(self, name: str) -> str | None:
        """Return the key of `labels` that `name` denotes: as itself, as its class name, or by its default question."""
        class_names = self.manifest.dataset.class_names if self.manifest else {}
        words = [
            words for class_name, words in class_names.items() if normalize_label(class_name) == normalize_label(name)
        ]
        labels = {normalize_label(label): label for label in self.labels}
        keys = map(normalize_label, [name, *words, replace_instruction(build_count_question(name), "")])
        return name if name in self.labels else next((labels[key] for key in keys if key in labels), None)

    def get_prompt_options(self) -> dict[str, Any]:
        """Return the fields of `TunedPrompt` that are known. A gains file alone records only `processor_args`."""
        if self.manifest:
            return self.manifest.prompt.model_dump()
        return {"processor_args": parse_processor_args(self.provenance.record.trained_on)}


def assign_labels(samples: SampleSet) -> pd.Series:
    """Return the label of each row of `samples`. Labels and questions correspond one to one.

    The label is the row's `label` cell, or `DEFAULT_LABEL` in a dataset without labels or questions. Where those do
    not determine the question, it is the question without its default answer instruction.
    """
    rows = samples.rows
    has_questions = "question" in samples.source.table
    labels = rows["label"].astype("str").str.strip() if "label" in rows else pd.Series(None, rows.index, "str")
    if not has_questions:
        labels = labels.mask(labels == "").fillna(DEFAULT_LABEL)
    stems = rows["question"].map(lambda question: replace_instruction(question, ""))
    for candidates in (labels, stems):
        pairs = set(zip(candidates, rows["question"], strict=True))
        if candidates.notna().all() and len(pairs) == candidates.nunique() == rows["question"].nunique():
            return candidates
    return rows["question"]


def write_manifest(
    out: Path,
    method: TuningMethod,
    *,
    record: TrainingRecord,
    settings: Settings,
    weights_digest: str,
    fingerprint: Mapping[str, Tensor],
    dataset_name: str | None,
    labels: Mapping[str, str],
    held_out: Mapping[str, Sequence[HeldOutPair]],
) -> None:
    """Write the manifest of a tuning whose `METHOD_FILES` exist. It completes the tuning, so call this last.

    Args:
        out: The tuning's directory, or its gains file.
        method: The method that made it.
        record: The base model, and every image that took part in training or in a choice.
        settings: The options of the tuning.
        weights_digest: The base model's `ModelHandle.weights_digest`.
        fingerprint: The result of `compute_weight_fingerprint` for the base model, without an adapter.
        dataset_name: The `DataSource.name` of the training set, or None for the built-in one.
        labels: The question of each label.
        held_out: For each label, the predicted and true counts of images that the predicting fit never saw.
    """
    manifest_path, paths = _get_local_paths(out, method)
    manifest = Manifest(
        method=method,
        files={name: _hash_file(path) for name, path in paths.items()},
        labels=dict(labels),
        prompt=TunedPrompt(**settings.model_dump(include=set(TunedPrompt.model_fields))),
        dataset=TunedDataset(
            name=dataset_name, **settings.model_dump(include=set(TunedDataset.model_fields) - {"name"})
        ),
        held_out={label: list(pairs) for label, pairs in held_out.items()},
        record=TrainingRecord(**record.model_dump(include=set(TrainingRecord.model_fields))),
        processor=get_public_name(settings.processor) if settings.processor else None,
        weights=weights_digest,
        weight_samples=fingerprint[SAMPLES].tolist(),
        weight_checksums=fingerprint[CHECKSUMS].tolist(),
    )
    manifest_path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(manifest_path) as file:
        file.write(manifest.model_dump_json().encode())


def open_tuning(location: str | Path) -> StoredTuning:
    """Read and validate the tuning at `location`: the `out` of `tune`, or the Hub id of a pushed tuning.

    Raises:
        UserError: There is no finished tuning at `location`, or it is damaged or of a newer format.
    """
    path = Path(location).expanduser()
    if path.suffix == REPORT_SUFFIX and path.with_suffix(GAINS_SUFFIX).is_file():
        path = path.with_suffix(GAINS_SUFFIX)
    if path.is_file() and path.name in (MANIFEST_FILE, READOUT_FILE, *METHOD_FILES["lora"]):
        return open_tuning(path.parent)
    if path.is_file():
        return _open_gains_file(path)
    if path.is_dir():
        return _open_directory(path, path.resolve().name, str(path))
    if not is_repo_id(str(location)) or path.suffix == GAINS_SUFFIX:
        raise UserError(f"There is no tuning at {location}. `python -m eval tune --out PATH` makes one.")
    return _open_directory(
        _download_tuning(Repo(str(location), "model", DOWNLOAD_ATTEMPTS)), str(location), str(location)
    )


def _download_tuning(repo: Repo) -> Path:
    try:
        manifest_path = repo.download_file(MANIFEST_FILE)
    except UserError as error:
        raise UserError(f"{repo.id} is neither a local path nor a tuning on the Hub. {error}") from None
    for name in METHOD_FILES[_read_manifest(manifest_path).method]:
        repo.download_file(name, commit=manifest_path.parent.name)
    return manifest_path.parent


def _open_directory(directory: Path, name: str, location: str) -> StoredTuning:
    if not (directory / MANIFEST_FILE).is_file():
        advice = "If `tune` was stopped, the same command finishes it."
        if (directory / ADAPTER_CONFIG).is_file():
            advice += " An adapter from another trainer is evaluated with --model."
        raise UserError(f"{location} has no {MANIFEST_FILE}, so it is not a finished tuning. {advice}")
    manifest = _read_manifest(directory / MANIFEST_FILE)
    _, paths = _get_local_paths(directory, manifest.method)
    for file_name, path in paths.items():
        if not path.is_file() or _hash_file(path) != manifest.files.get(file_name):
            raise UserError(f"{file_name} in {location} is missing, or was changed after tuning. Run `tune` again.")
    fingerprint = {SAMPLES: torch.tensor(manifest.weight_samples), CHECKSUMS: torch.tensor(manifest.weight_checksums)}
    return StoredTuning(name, manifest.method, paths, Provenance(location, manifest.record, fingerprint), manifest)


def _open_gains_file(path: Path) -> StoredTuning:
    """A manifest that describes another file is ignored, because its held-out errors are not those of `path`."""
    file = read_gains(path)
    manifest_paths = [_get_local_paths(path, "gains")[0], path.with_name(MANIFEST_FILE)]
    manifests = (_read_manifest(manifest_path) for manifest_path in manifest_paths if manifest_path.is_file())
    manifest = next((manifest for manifest in manifests if manifest.files.get(GAINS_FILE) == _hash_file(path)), None)
    provenance = Provenance(str(path), manifest.record if manifest else file.header, file.tensors)
    return StoredTuning(path.name, "gains", {GAINS_FILE: path}, provenance, manifest)


def _get_local_paths(out: Path, method: TuningMethod) -> tuple[Path, dict[str, Path]]:
    """Return the path of the manifest and of each of the `METHOD_FILES`, for a directory or a gains file `out`."""
    if out.is_file():
        return out.with_suffix(REPORT_SUFFIX) / MANIFEST_FILE, {GAINS_FILE: out}
    return out / MANIFEST_FILE, {name: out / name for name in METHOD_FILES[method]}


def _read_manifest(path: Path) -> Manifest:
    return validate_content(read_versioned_json(path, FORMAT_VERSION, "a tuning's manifest"), Manifest, path)


def _hash_file(path: Path) -> str:
    """An adapter's digest omits the location of its base model, which may move."""
    if path.name == ADAPTER_CONFIG:
        with suppress(ValueError, TypeError):
            return compute_digest(json.loads(path.read_bytes()) | {ADAPTER_BASE_KEY: None})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
