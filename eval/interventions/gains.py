"""Tuned gains: the safetensors file that `tune` writes, and the step that applies it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from eval.hooks.points import HookPoint
from eval.hooks.tokens import Layer, TokenInfo, Tokens
from eval.interventions.operations import AttentionMassTarget
from eval.interventions.provenance import CHECKSUMS, SAMPLES, Provenance, TrainingRecord
from eval.interventions.step import Step
from eval.metadata import GAINS_SUFFIX, MANIFEST_FILE, StepSpec
from vlm_count.errors import UserError, create_unknown_name_error, summarize_exception
from vlm_count.files import write_atomically

TUNED_STEP_NAME = "tuned"

FORMAT_VERSION = 2  # 2 adds CHECKSUMS, and the header's fields that have defaults
HEADER_KEY = "vlm-count"
QUESTION_CONTROL, OUTPUT_CONTROL = "question", "output"
GAINS_CONTROLS = (QUESTION_CONTROL, OUTPUT_CONTROL)
# The names of the tensors in a file.
GAINS, TOKENS, WEIGHT, BIAS = "log_gains", "tokens", "weight", "bias"
MAX_GAINS_FILE_BYTES = 100_000_000


class GainsHeader(TrainingRecord, frozen=True):
    """The metadata of a gains file, stored as JSON under `HEADER_KEY`."""

    format_version: int = FORMAT_VERSION
    control: Literal["question", "output"] | None
    queries: Literal["text", "reply"]


@dataclass(frozen=True, eq=False)
class GainsFile:
    """The validated content of a file of gains, or of one of their controls."""

    path: Path
    header: GainsHeader
    tensors: dict[str, Tensor]
    digest: str


def get_control_path(path: Path, control: str | None) -> Path:
    """Return the path of the file for `control` beside the gains at `path`, or `path` if `control` is None."""
    return path.with_suffix(f".control-{control}{GAINS_SUFFIX}") if control else path


def write_gains(path: Path, header: GainsHeader, tensors: dict[str, Tensor]) -> None:
    """Write `header` and `tensors` to `path` atomically."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as file:
        file.write(save(cpu_tensors, {HEADER_KEY: header.model_dump_json()}))


def read_gains(path: Path) -> GainsFile:
    """Read the gains file at `path`.

    Raises:
        UserError: The file is missing, damaged, not written by `tune`, or of a newer format.
    """
    if not path.is_file():
        raise UserError(f"There is no file {path}. `python -m eval tune` makes one.")
    if path.stat().st_size > MAX_GAINS_FILE_BYTES:
        raise UserError(f"{path} is too large to be a file of gains (limit: {MAX_GAINS_FILE_BYTES} bytes).")
    try:
        with safe_open(path, "pt") as file:
            header = GainsHeader.model_validate_json((file.metadata() or {})[HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is not a dict
    except (SafetensorError, KeyError, ValidationError) as error:
        raise UserError(f"{path} was not written by `tune`, or is damaged: {summarize_exception(error)}") from None
    if header.format_version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format {header.format_version}. Upgrade vlm-count to read it.")
    _check_tensors(path, header, tensors)
    return GainsFile(path, header, tensors, hashlib.sha256(path.read_bytes()).hexdigest()[:32])


def _check_tensors(path: Path, header: GainsHeader, tensors: dict[str, Tensor]) -> None:
    layer_count, head_count, width = header.sizes
    token_count = len(tensors.get(TOKENS, ()))
    output_shapes = {TOKENS: (token_count,), WEIGHT: (token_count, width), BIAS: (token_count,)}
    shapes = output_shapes if header.control == OUTPUT_CONTROL else {GAINS: (layer_count, head_count)}
    for name, shape in shapes.items():
        if name not in tensors or tensors[name].shape != shape or not tensors[name].isfinite().all():
            raise UserError(
                f"{path} is damaged: it needs {name}, as finite numbers of shape {shape}. Run `tune` again."
            )
    for name in (SAMPLES, CHECKSUMS) if header.format_version > 1 else (SAMPLES,):
        if name not in tensors or len(tensors[name]) != len(tensors[SAMPLES]):
            raise UserError(f"{path} is damaged: it needs {name}, with a row for each weight. Run `tune` again.")


def select_weighted_slots(tokens: Tokens, control: str | None) -> torch.Tensor:
    """Return which slots of `tokens` the gains scale: the question's if that is the `control`, else the image's."""
    return tokens.is_question if control == QUESTION_CONTROL else tokens.is_image


@dataclass(frozen=True, kw_only=True)
class TunedStep(Step):
    """A step that applies the gains that `tune` learned, or one of their controls."""

    file: GainsFile

    @classmethod
    def from_gains_file(cls, file: GainsFile) -> Self:
        """Return the step that applies `file`."""
        return cls(name=TUNED_STEP_NAME, file=file, queries=file.header.queries, control=file.header.control)

    @classmethod
    def from_path(cls, path: Path, control: str | None = None) -> TunedStep:
        """Return the step for the gains file at `path`, or for its `control`."""
        step = cls.from_gains_file(read_gains(path))
        return step if control in (None, step.control) else step.as_control(str(control))

    @property
    def spec(self) -> StepSpec:
        """Omits `queries`, which the file defines, and the file's directory, because results get published."""
        return super().spec.model_copy(update={"file": self.file.path.name, "queries": "all"})

    @property
    def site(self) -> HookPoint | None:
        return HookPoint.LOGITS if self.control == OUTPUT_CONTROL else None

    def compute_bias(self, layer: Layer, tokens: Tokens) -> AttentionMassTarget:
        """Return the log-gain of each head of `layer` on the weighted slots of `tokens`."""
        return AttentionMassTarget(
            self.file.tensors[GAINS][layer.index, :, None] * select_weighted_slots(tokens, self.control)
        )

    def edit_values(self, layer: Layer, tokens: TokenInfo, values: Tensor) -> Tensor:
        """Add the output control's linear map of the final states of `tokens` to the logits `values` (`layer` is 0)."""
        assert tokens.final_states is not None
        token_ids, weight, bias = (self.file.tensors[name].to(values.device) for name in (TOKENS, WEIGHT, BIAS))
        return values.index_add(1, token_ids, (tokens.final_states.float() @ weight.T + bias).to(values.dtype))

    @property
    def reads(self) -> set[str]:
        return {"question"} if self.control == QUESTION_CONTROL else set()

    @property
    def source_digest(self) -> str:
        return self.file.digest

    @property
    def control_names(self) -> tuple[str, ...]:
        """The controls whose files are in the same directory as this step's file."""
        if self.file.header.control:
            return (self.file.header.control,)
        names = []
        for control in GAINS_CONTROLS:
            with suppress(UserError):
                names.append(str(self.as_control(control).control))
        return tuple(names)

    def check_control_files(self) -> None:
        """Raise `UserError` if a control that `tune` wrote is missing. A tuning directory has no output control."""
        is_in_tuning_directory = self.file.path.with_name(MANIFEST_FILE).is_file()
        for control in (QUESTION_CONTROL,) if is_in_tuning_directory else GAINS_CONTROLS:
            self.as_control(control)

    def as_control(self, control: str) -> TunedStep:
        """Read the file of `control`, and verify that the same tuning wrote it."""
        if control not in GAINS_CONTROLS:
            raise create_unknown_name_error("control", control, GAINS_CONTROLS)
        file = read_gains(get_control_path(self.file.path, control))
        if (file.header.recipe, file.header.control) != (self.file.header.recipe, control):
            raise UserError(
                f"{file.path} is not the {control} control of {self.file.path}. Run `tune` again, which writes them "
                "together."
            )
        return TunedStep.from_gains_file(file)

    @property
    def provenance(self) -> Provenance:
        """The checks against the base model and the training images of this step's file."""
        return Provenance(str(self.file.path), self.file.header, self.file.tensors)
