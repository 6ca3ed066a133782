"""The metadata that a run stores about its settings, its model and its intervention."""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import BaseModel

PLACEMENT_KEYS = ("layers", "heads", "queries", "control")
BIAS = "attention_bias"  # in place of a site, for an operation that reweights fused attention
SERVER = "server"  # as a device, a processor and an engine's path
LOADED = "loaded"  # replaces the digest of a model or processor that was passed as a Python object
NEUTRAL_REVISION = "neutral@2"  # part of the run id; a stored run without it scaled all tokens equally
TuningMethod = Literal["gains", "readout", "lora"]
MANIFEST_FILE, GAINS_SUFFIX = "tuning.json", ".safetensors"  # which identify the two forms of a stored tuning
# By the `operation` of a tuned run's only step.
TUNING_OPERATIONS: dict[str, TuningMethod] = {"tuned": "gains", "readout": "readout", "lora": "lora"}


class RunSettings(BaseModel, frozen=True):
    """Every setting that can change a reply, apart from the rows and the intervention.

    A new field needs a default. At that value it stays out of the run id, so that stored runs keep theirs.
    """

    weights: str  # a Hub commit, or a digest of the content
    processor: str
    processor_args: dict[str, Any]
    template_args: dict[str, Any]
    system_prompt: str | None
    max_new_tokens: int | None
    request: dict[str, Any] = {}  # the decoding options that a server accepted, with the user's extra fields
    is_repeatable: bool = True  # False if a server accepted temperature 0 and gave a repeated request another reply
    record_attention: bool = False
    dtype: str
    device: str
    engine_path: str
    engine_version: int
    libraries: dict[str, str]
    recorders: dict[str, dict[str, Any]] = {}  # custom recorders, by name
    probabilities_up_to: int | None = None  # the last count whose probability is stored
    follow_up: bool = True  # also for a run that predates follow-ups, which generates them when resumed
    answer_position_version: int = 1  # of the rule that finds the count in a reply, if `uses_answer_position`

    @property
    def uses_answer_position(self) -> bool:
        """Return whether the run stores probabilities or arrays that are measured at the answer position."""
        records_answer = any(recorder["positions"] == "answer" for recorder in self.recorders.values())
        return bool(self.probabilities_up_to or self.record_attention or records_answer)

    @property
    def is_greedy(self) -> bool:
        """Return whether decoding is greedy, which only a server may fail to be."""
        return self.device != SERVER or (self.request.get("temperature") == 0 and self.is_repeatable)


class ModelInfo(BaseModel, frozen=True):
    """Where the model came from. Names only, never paths."""

    model: str
    revision: str | None
    commit: str | None
    processor: str
    trust_remote_code: bool
    parent_directory: str | None = None  # the name of a local checkpoint's parent, for labels; never published


class StepSpec(BaseModel, frozen=True):
    """One operation of an intervention, and where it acts."""

    operation: str
    site: str = BIAS
    parameters: dict[str, tuple[float, float]] = {}  # at the first and the last of its layers
    layers: str = "all"  # `layers` and `heads` use the syntax of a spec
    heads: str = "all"
    queries: str = "all"
    control: str | None = None
    file: str | None = None  # the name of a tuning: its file, its directory or its Hub id

    def to_text(self, omitted: Collection[str] = ()) -> str:
        """Return the step as a spec, with every parameter except those in `omitted`."""
        options = {
            key: "..".join(f"{bound:.12g}" for bound in dict.fromkeys(bounds))
            for key, bounds in self.parameters.items()
        }
        options |= {
            key: value for key in ("file", *PLACEMENT_KEYS) if (value := getattr(self, key)) not in (None, "all")
        }
        options_text = ",".join(f"{key}={value}" for key, value in options.items() if key not in omitted)
        return f"{self.operation}:{options_text}" if options_text else self.operation
