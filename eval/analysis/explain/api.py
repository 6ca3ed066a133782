"""`explain`: select the questions, generate their replies, and compute a panel of maps for each."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from dataset_builder.conditions import BASELINE
from dataset_builder.questions import replace_instruction
from eval.analysis.explain.attribution import compute_attribution
from eval.analysis.explain.report import Explanation, Panel
from eval.config import EXPLAIN_SETTINGS, LoadedModel, Settings, document_options, resolve_settings
from eval.data.images import decode_image, decode_mask
from eval.data.loader import build_sample_set, open_source, select_source_rows
from eval.data.sam import add_sam_masks
from eval.engine import EngineFactory, GenerationRequest, Job, LocalEngine, StopCriteria, derive_image_seed
from eval.interventions.intervention import Intervention
from eval.interventions.spec import build_validated_sweep, check_has_image_keys, parse_index_selection, parse_layers
from eval.interventions.step import resolve_indices
from eval.models.architectures import QUESTION, DecoderSpec, compute_token_views
from eval.models.geometry import compute_mask_coverage
from eval.runs.schema import GROUND_TRUTH_FLAG, TRAINED_FLAG
from eval.scoring.parser import find_count_tokens
from eval.scoring.replies import parse_count
from vlm_count.errors import UserError, create_unknown_name_error
from vlm_count.pixels import compute_pixel_digest


@dataclass(frozen=True)
class ExplainConfig:
    """The arguments of `explain` that are not in `Settings`."""

    id: str | None
    image: str | Path | None
    question: str | None
    mask: str | Path | None
    across: str | None
    layers: str
    heads: str
    lpv_layers: int | None


@dataclass(frozen=True)
class ExplainInput:
    """The input of one panel."""

    job: Job  # with one request
    count: int | None  # the true count, if the dataset gives it


@document_options(EXPLAIN_SETTINGS)
def explain(
    model: Any,
    processor: Any = None,
    *,
    id: str | None = None,
    image: str | Path | None = None,
    question: str | None = None,
    mask: str | Path | None = None,
    across: str | None = None,
    layers: str = "all",
    heads: str = "all",
    lpv_layers: int | None = None,
    **options: Any,
) -> Explanation:
    """Compute attention and relevance maps for one question: a dataset row, or a custom image and question.

    Args:
        model: A Hub id, a directory or a loaded model.
        processor: The processor of a loaded model. Otherwise None, a Hub id or a directory.
        id: The id of the dataset row to explain.
        image: The path of a custom image, in place of `id`.
        question: The question about `image`.
        mask: The path of a mask of the objects in `image`.
        across: Show `id` under each `prompt_level`, or under each level of a factor such as `object_color`.
        layers: The layers to average attention over, such as "late" or "8-15".
        heads: The heads to average attention over, such as "0,3-5".
        lpv_layers: The number of final layers through which relevance is propagated. Default: all.
        **options: The keyword arguments below.

    Returns:
        One panel for each question, and one more for each question and intervention.
    """
    settings, loaded = resolve_settings(model, processor, options)
    config = ExplainConfig(id, image, question, mask, across, layers, heads, lpv_layers)
    return run_explanation(settings, config, loaded)


def run_explanation(settings: Settings, config: ExplainConfig, loaded: LoadedModel | None = None) -> Explanation:
    """Explain the question that `config` selects, for the model of `settings` or the `loaded` one."""
    factory = EngineFactory(settings, loaded)
    if factory.has_generation_hooks:
        raise UserError("Call `explain` outside `reweighted`, and give it the intervention as `reweight`.")
    check_has_image_keys(factory.model_handle.config)
    layers, heads = _select_layers_and_heads(config, DecoderSpec.from_config(factory.model_handle.config))
    interventions = build_validated_sweep(settings.reweight, settings.controls, factory.prompt_processor)
    inputs = _add_interventions(_load_inputs(config, settings), interventions)
    # This raises an error, before the weights are loaded, if the image tokens cannot be mapped to pixels.
    first_image = decode_image(next(iter(inputs.values())).job.image)
    compute_token_views(factory.prompt_processor.process_image(first_image, ["?"]).image_info)

    engine = factory.create_engine(interventions, max_cache_mode="nothing")
    panels = [
        _compute_panel(engine, label, panel_input, layers, heads, config.lpv_layers)
        for label, panel_input in inputs.items()
    ]
    selection = f"layers: {config.layers}, heads: {config.heads}"
    return Explanation(factory.model_handle.name, panels, layers, heads, selection)


def _select_layers_and_heads(config: ExplainConfig, decoder: DecoderSpec) -> tuple[list[int], list[int]]:
    layer_count = len(decoder.layer_types)
    layers = resolve_indices(parse_layers(config.layers), layer_count)
    attention_layers = [layer for layer in layers if layer in decoder.attention_layers]
    if not attention_layers or max(layers) >= layer_count:
        raise UserError(f"--layers must be among the attention layers {decoder.attention_layers}, got {config.layers}.")
    heads = resolve_indices(parse_index_selection("heads", config.heads, ["all"]), decoder.heads)
    if max(heads) >= decoder.heads:
        raise UserError(f"--heads must be between 0 and {decoder.heads - 1}, got {config.heads}.")
    if not 0 <= (config.lpv_layers or 0) <= layer_count:
        raise UserError(f"--lpv-layers must be between 1 and {layer_count}, got {config.lpv_layers}.")
    return attention_layers, heads


def _load_inputs(config: ExplainConfig, settings: Settings) -> dict[str, ExplainInput]:
    """Return the baseline inputs by panel label."""
    if config.id and not (config.image or config.question or config.mask):
        return _load_dataset_inputs(settings, config.id, config.across)
    if not (config.image and config.question) or config.id or config.across:
        raise UserError("Give either --id, optionally with --across, or --image and --question.")
    image_path, mask_path = Path(config.image).expanduser(), Path(config.mask).expanduser() if config.mask else None
    image = decode_image(image_path)
    if mask_path and (mask_size := decode_mask(mask_path).shape[::-1]) != image.size:
        raise UserError(f"--mask must have the image's size {image.size}, got {mask_size}.")
    request = GenerationRequest(image_path.name, config.question, mask=mask_path)
    job = Job(image_path, [request], derive_image_seed(compute_pixel_digest(image)))
    return {image_path.name: ExplainInput(job, count=None)}


def _load_dataset_inputs(settings: Settings, row_id: str, across: str | None) -> dict[str, ExplainInput]:
    source = open_source(settings)
    table = select_source_rows(source, settings)
    if row_id not in set(table["id"]):
        raise create_unknown_name_error("id", row_id, table["id"])
    rows, label_column = _select_panel_rows(table, row_id, across)
    samples = build_sample_set(source, rows)
    if not samples.has_masks:
        samples = add_sam_masks(samples, settings.sam, settings.device)
    jobs = {
        sample.id: Job(image, [GenerationRequest(sample.id, sample.text, mask=sample.mask)], derive_image_seed(digest))
        for image, digest, image_samples in samples.iter_by_image(samples.image_digests.notna())
        for sample in image_samples
    }
    return {row[label_column]: ExplainInput(jobs[row["id"]], row["count"]) for row in rows.to_dict("records")}


def _select_panel_rows(table: pd.DataFrame, row_id: str, across: str | None) -> tuple[pd.DataFrame, str]:
    """Return the rows of `table` that differ from `row_id` only in `across`, and the column that labels them."""
    row = table[table["id"] == row_id]
    if not across:
        return row, "id"
    choices = ["prompt_level", *(name for name in table["factor"].unique() if name != BASELINE)]
    if across not in choices:
        raise create_unknown_name_error("value of --across", across, choices)
    fixed_columns = ["factor", "level"] if across == "prompt_level" else ["prompt_level"]
    fixed_columns.append("layout_id" if row["layout_id"].notna().all() else "id")
    matches = table[(table[fixed_columns] == row[fixed_columns].iloc[0]).all(axis="columns")]
    if across == "prompt_level":
        return matches, "prompt_level"
    return matches[matches["factor"].isin([BASELINE, across])], "level"


def _add_interventions(
    baselines: dict[str, ExplainInput], interventions: list[Intervention]
) -> dict[str, ExplainInput]:
    """Follow each of `baselines` with a copy under each of `interventions`."""
    inputs = {}
    for label, baseline in baselines.items():
        inputs[label] = baseline
        [request] = baseline.job.requests
        for intervention in interventions:
            if intervention.uses_mask and not request.mask:
                raise UserError(f"{intervention} needs --mask, an image that shows where the objects are.")
            name = f"{label} + {intervention}" if len(baselines) > 1 else str(intervention)
            while name in inputs:  # two user-defined functions may have the same name
                name += "′"
            flag = GROUND_TRUTH_FLAG if intervention.uses_mask else TRAINED_FLAG if intervention.tuned else ""
            job = replace(baseline.job, requests=[replace(request, intervention=intervention)])
            inputs[f"{name}\n{flag}".strip()] = replace(baseline, job=job)
    return inputs


def _compute_panel(
    engine: LocalEngine,
    label: str,
    panel_input: ExplainInput,
    layers: list[int],
    heads: list[int],
    lpv_layers: int | None,
) -> Panel:
    [output] = engine.run_jobs([panel_input.job])
    image = engine.prepare_job(replace(panel_input.job, requests=[output.resolved_intervention or output.request]))
    [prepared] = image.requests
    span = None if output.cut_off else find_count_tokens(output.text, output.token_ends, output.request.question)
    # If the reply has no count, the position that predicts its first token is used as the answer position.
    reply_tokens, count_start = (output.tokens[: span.stop], span.start) if span else ([0], 0)
    attribution = compute_attribution(engine, image, reply_tokens, count_start, heads, lpv_layers)
    question_attention = attribution.question_attention[layers].mean(axis=0)  # [question tokens, image tokens]
    question_tokens = prepared.prompt.ids[prepared.prompt.slots == QUESTION].tolist()
    views, mask = compute_token_views(image.image_info), prepared.request.mask
    return Panel(
        label=label,
        image=image.image,
        question=prepared.question,
        reply=output.text,
        prediction=None if output.cut_off else parse_count(output.text, output.request.question),
        count=panel_input.count,
        views=views,
        on_object=compute_mask_coverage(views, decode_mask(mask))[1] if mask else None,
        attention_by_head=attribution.attention,
        attention=attribution.attention[layers][:, heads].mean(axis=(0, 1)),
        words=[
            (word, question_attention[token_slice].mean(axis=0))
            for word, token_slice in _iter_words(question_tokens, engine.stop_criteria)
        ],
        relevance=attribution.relevance if span else None,
    )


def _iter_words(question_tokens: list[int], stop_criteria: StopCriteria) -> Iterator[tuple[str, slice]]:
    """Yield each word before the answer instruction, with its slice of `question_tokens`."""
    text, token_ends = stop_criteria.decode_tokens(question_tokens), stop_criteria.get_token_ends(question_tokens)
    instruction_start = len(text) - len(text.lstrip()) + len(replace_instruction(text, ""))
    for word in re.finditer(r"\w+", text[:instruction_start]):
        yield word[0], slice(bisect_right(token_ends, word.start()), bisect_right(token_ends, word.end() - 1) + 1)
