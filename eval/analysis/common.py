"""What the analyses share: cache keys, resumable computation, model checks and estimate columns."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import BaseModel

from eval.distributed import get_world_size
from eval.engine import ENGINE_VERSION, EngineFactory, Job, LocalEngine, Request, RequestOutput
from eval.hooks.recorders import Recorder
from eval.interventions.spec import GRID_IMAGE_SIZE, check_has_image_keys
from eval.metrics.core import SCORER_VERSION
from eval.reports.format import format_estimate
from eval.runs.checkpoint import CheckpointWriter, load_array, read_checkpoint
from eval.scoring.markup import THOUGHT_CLOSES, THOUGHT_OPENS, find_thinking_delimiters, is_mid_thought
from eval.scoring.parser import ANSWER_POSITION_VERSION
from eval.scoring.replies import parse_count
from eval.stats.clusters import MIN_CLUSTER_COUNT
from eval.stats.intervals import TAIL_PROBABILITY, Interval
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest
from vlm_count.terminal import create_progress_bar

type Arrays = Mapping[str, np.ndarray]
type ComputeFunction[Item] = Callable[[list[Item]], Iterable[tuple[Item, Arrays]]]  # may yield in any order
type EstimateColumns = dict[str, float | None]  # NAME, NAME_low and NAME_high for each estimate

BOOTSTRAP_RESAMPLES = 2000
_EMPTY_THOUGHT = re.compile(rf"(?:{THOUGHT_OPENS.pattern})\s*(?:{THOUGHT_CLOSES.pattern})", re.IGNORECASE)


def compute_cache_key(*inputs: object) -> str:
    """Hash the content of every input of a cached computation.

    Args:
        *inputs: JSON values, dataclasses, pydantic models, mappings, sequences, sets, NumPy arrays, bytes, files
            (hashed by content) and `functools.partial` objects of module-level functions, nested to any depth.

    Returns:
        32 hexadecimal digits, which are the same in every process.

    Raises:
        TypeError: If an input's content cannot be hashed, such as a closure. No input is ever skipped.
    """
    return compute_digest(_serialize_input(inputs))


def compute_analysis_key(factory: EngineFactory, analysis_version: int, *inputs: object) -> str:
    """Hash the model and prompt options of `factory`, `analysis_version`, the code versions and other `inputs`.

    A model that was passed as an object has a random weights digest, so its key never repeats.
    """
    handle, settings = factory.model_handle, factory.settings
    model = [handle.weights_digest, handle.processor_digest, handle.dtype, handle.device]
    options = settings.model_dump(include={"system_prompt", "processor_args", "template_args", "max_new_tokens"})
    versions = [analysis_version, ENGINE_VERSION, SCORER_VERSION, ANSWER_POSITION_VERSION]
    return compute_cache_key(model, options, *inputs, [*versions, version("torch"), version("transformers")])


def _serialize_input(value: object) -> object:
    match value:
        case None | str() | int() | float():
            return value
        case bytes():
            return {"sha256": hashlib.sha256(value).hexdigest()}
        case Path():
            return _serialize_input(value.read_bytes())
        case np.generic() | np.ndarray():
            return _serialize_input(value.tolist())
        case BaseModel():
            return _serialize_input(value.model_dump())
        case Mapping():  # in iteration order, because cached arrays follow that order
            return {"items": _serialize_input(list(value.items()))}
        case Set():
            return {"members": sorted(map(compute_cache_key, value))}
        case Sequence():
            return [_serialize_input(element) for element in value]
        case partial() if "<" not in value.func.__qualname__:  # not <lambda> or <locals>
            return {"call": _serialize_input([value.func.__qualname__, value.args, value.keywords])}
        case _ if is_dataclass(value):
            return {"fields": {field.name: _serialize_input(getattr(value, field.name)) for field in fields(value)}}
    raise TypeError(f"Cannot compute a cache key from a value of type {type(value).__name__}: {value!r}")


@dataclass(frozen=True, eq=False)
class _StoredArrays(Mapping[str, np.ndarray]):
    """The arrays of a checkpoint entry. Each access reads from disk, so entries take no memory until they are used."""

    directory: Path
    locations: Mapping[str, Any]

    def __getitem__(self, name: str) -> np.ndarray:
        return load_array(self.directory, self.locations[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.locations)

    def __len__(self) -> int:
        return len(self.locations)


def get_stage_directory(cache_directory: Path, stage: str) -> Path:
    """Return the directory in `cache_directory` that holds the checkpoint of `stage`."""
    return cache_directory / stage.replace(" ", "-")


def load_or_compute[Item](
    cache_directory: Path,
    stage: str,
    items: Sequence[Item],
    compute: ComputeFunction[Item],
    shared_inputs: object = None,
) -> list[Arrays]:
    """Return each item's arrays from a checkpoint, after computing and appending those that it lacks.

    Args:
        cache_directory: Its name must cover every input of `compute` other than the item and `shared_inputs`.
        stage: The name of the computation, for its checkpoint directory and its progress bar.
        items: Hashable values that `compute_cache_key` accepts. An entry's key covers the item's whole content.
        compute: Called with the missing items. Each result is stored when it is yielded, so a killed process resumes.
        shared_inputs: The inputs of `compute` that all items share, which are part of each key.

    Returns:
        For each of `items`, a mapping that reads its arrays from disk on access.
    """
    directory = get_stage_directory(cache_directory, stage)
    directory.mkdir(parents=True, exist_ok=True)
    shared_key = compute_cache_key(shared_inputs)
    keys = {item: compute_cache_key(item, shared_key) for item in items}
    entries = read_checkpoint(directory)
    if missing := [item for item in items if keys[item] not in entries]:
        with (
            CheckpointWriter(directory) as writer,
            create_progress_bar(stage.capitalize(), len(items), "image", len(items) - len(missing)) as progress_bar,
        ):
            for item, arrays in compute(missing):
                entries[keys[item]] = writer.append_entry({"id": keys[item], "arrays": arrays})
                progress_bar.update()
    return [_StoredArrays(directory, entries[keys[item]]["arrays"]) for item in items]


def run_jobs_by_item[Item](
    engine: LocalEngine, items: Sequence[Item], build_job: Callable[[Item], Job], recorders: Sequence[Recorder] = ()
) -> Iterator[tuple[Item, list[RequestOutput]]]:
    """Run `build_job` of each of `items` on `engine` with `recorders`.

    Yields:
        Each item with its outputs in the order of its requests, as soon as all of them have finished.
    """
    pending: dict[Request, tuple[Item, dict[Request, Any]]] = {}

    def iter_jobs() -> Iterator[Job]:
        for item in items:
            job = build_job(item)
            pending.update(dict.fromkeys(job.requests, (item, dict.fromkeys(job.requests))))
            yield job

    with closing(engine.run_jobs(iter_jobs(), recorders=recorders)) as outputs:
        for output in outputs:
            item, item_outputs = pending.pop(output.request)
            item_outputs[output.request] = output
            if all(item_outputs.values()):
                yield item, list(item_outputs.values())


def parse_output_count(output: RequestOutput) -> float:
    """Return the count in `output` or in its follow-up, or NaN if there is none."""
    reply = output.follow_up or output
    count = None if reply.cut_off else parse_count(reply.text, output.request.question)
    return np.nan if count is None else count


def create_blank_image() -> Image.Image:
    """Return a white image of the dataset's size, for checks that need some image."""
    return Image.new("RGB", GRID_IMAGE_SIZE, "white")


def check_analysis_is_supported(factory: EngineFactory, command: str) -> None:
    """Check that `command` can run in this process and at a fixed answer position, without loading any weights.

    Raises:
        UserError: If there are several processes, or if the model of `factory` is inside `reweighted`, has no image
            tokens in its decoder, or has a chat template that opens a thought.
    """
    if get_world_size() > 1:
        raise UserError(f"`{command}` runs in one process, got {get_world_size()} processes.")
    if factory.has_generation_hooks:
        raise UserError(f"Call `{command}` outside `reweighted`.")
    check_has_image_keys(factory.model_handle.config)
    [prompt] = factory.prompt_processor.process_image(create_blank_image(), ["?"]).prompts.values()
    tokenizer = factory.prompt_processor.processor.tokenizer
    prompt_suffix = tokenizer.decode(prompt.ids[prompt.image_end :])
    if is_mid_thought(find_thinking_delimiters(tokenizer).with_standard_tags(prompt_suffix)):
        raise UserError(
            "This model's template opens a thought, so its count has no fixed position. Turn thinking off, "
            "as with --template-arg enable_thinking=false."
        )


def check_reply_has_no_thought(reply: str) -> None:
    """Reject a complete or truncated `reply` that contains a thought. An empty thought is a fixed prefix, and passes.

    Raises:
        UserError: If `reply` contains a thought.
    """
    text = _EMPTY_THOUGHT.sub("", reply)
    if THOUGHT_OPENS.search(text) or THOUGHT_CLOSES.search(text):
        raise UserError(
            f"This model opens a thought in its reply ({reply[:40]!r}), so its count has no fixed position. "
            "Turn thinking off with --template-arg or --system-prompt, or use the model's non-thinking variant."
        )


def build_interval_columns(name: str, value: float | None, interval: Interval | None) -> EstimateColumns:
    """Return `value` and the bounds of `interval` as the columns `name`, `name`_low and `name`_high."""
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def format_estimate_columns(row: Mapping[str, Any], name: str, spec: str = "z.2f") -> str:
    """Format the estimate that `build_interval_columns` stored in `row` under `name`, with the format `spec`."""
    return format_estimate(row[name], (row[f"{name}_low"], row[f"{name}_high"]), spec)


def estimate_ratio_of_sums(numerators: np.ndarray, denominators: np.ndarray) -> EstimateColumns:
    """Estimate the sum of `numerators` over the sum of `denominators`, as the column "share".

    A mean of ratios would be unstable, because one unit's denominator can be near 0. The interval is a bootstrap
    over the units, which must be independent.
    """
    unit_count = len(denominators)
    resamples = np.random.RandomState(0).randint(unit_count, size=(BOOTSTRAP_RESAMPLES, unit_count))
    resampled_denominators = denominators[resamples].sum(axis=1)
    if not resampled_denominators.all():
        return build_interval_columns("share", np.nan, None)
    ratios = numerators[resamples].sum(axis=1) / resampled_denominators
    low, high = np.quantile(ratios, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])
    interval = (low, high) if unit_count >= MIN_CLUSTER_COUNT else None
    return build_interval_columns("share", numerators.sum() / denominators.sum(), interval)
