"""Simulated predictions on grid-shaped and custom rows, and stored runs made from them."""

import numpy as np
import pandas as pd

from dataset_builder.buckets import format_count_bucket
from dataset_builder.card import Build
from eval.metadata import ModelInfo, RunSettings
from eval.runs.schema import RowSelection, RunHeader
from eval.runs.store import finish_run, get_run_path
from eval.scoring.parser import parse_replies
from vlm_count.hashing import compute_digest

CONDITIONS = [("baseline", "baseline"), ("object_color", "red"), ("background_color", "red")]
SPECIAL_CHARACTER_NAME = r"[a]_b & 5% #{x} $y^2$ ~\input <b>|--*"


def build_grid_rows(counts=range(1, 51), conditions=CONDITIONS, prompt_levels=("P1", "P2"), layouts_per_count=1):
    """Build the rows of a grid: counts x layouts x conditions x prompt levels."""
    return pd.DataFrame(
        {
            "id": f"n{count:02d}-{index}-{factor}-{level}-{prompt_level}",
            "count": count,
            "count_bucket": format_count_bucket(count),
            "factor": factor,
            "level": level,
            "prompt_level": prompt_level,
            "layout_id": f"n{count:02d}-{index}",
            "image_id": f"n{count:02d}-{index}-{factor}-{level}",
            "question": "How many? Answer the count within curly brackets, eg.{10}",
        }
        for count in counts
        for index in range(layouts_per_count)
        for factor, level in conditions
        for prompt_level in prompt_levels
    )


def build_custom_rows(counts, **columns):
    """Build the rows of a custom dataset, with one layout per row unless `columns` overrides it."""
    names = [f"{number:016x}" for number in range(len(counts))]
    rows = pd.DataFrame({"id": names, "layout_id": names, "image_id": names, "count": counts})
    defaults = {"factor": "baseline", "level": "baseline", "prompt_level": "P1", "question": "How many?"}
    return rows.assign(count_bucket=rows["count"].map(format_count_bucket), **defaults | columns)


def add_replies(rows, answers):
    """Add a reply for each of `answers`, where NaN is a reply with no count."""
    replies = ["I cannot tell." if np.isnan(answer) else f"{{{answer:.0f}}}" for answer in np.asarray(answers, float)]
    return rows.assign(reply=replies, cut_off=False)


def score_answers(rows, answers):
    """Return `rows` with parsed replies that give `answers`."""
    rows = add_replies(rows, answers)
    return parse_replies(rows.drop(columns="cut_off"), rows["cut_off"])


def store_run(
    results,
    rows,
    answers,
    model="observer",
    reweight=None,
    baseline=None,
    whole=True,
    dtype="float32",
    broken=None,
    facts=None,
    **header,
):
    """Store a run under `results`. `header` overrides `RunHeader` fields, and `facts` go to `finish_run`."""
    fingerprint = compute_digest(rows["id"].tolist())[:16]
    fields = {
        "run_id": compute_digest([model, reweight, fingerprint, dtype])[:16],
        "model": model,
        "reweight": reweight,
        "role": "reweighting" if reweight else "baseline",
        "uses_ground_truth": False,
        "sources": [],
        "baseline_id": baseline and baseline.run.run_id,
        "control_ids": [],
        "origin": ModelInfo(model=model, revision=None, commit=None, processor=model, trust_remote_code=False),
        "setup": RunSettings(
            **dict.fromkeys(["weights", "processor"], "0"),
            **dict.fromkeys(["system_prompt", "max_new_tokens"]),
            **{name: {} for name in ["processor_args", "template_args", "libraries"]},
            dtype=dtype,
            device="cpu",
            engine_path="prefix",
            engine_version=1,
        ),
        "dataset": RowSelection(
            **dict.fromkeys(["build", "limit", "instruction"]),
            fingerprint=fingerprint,
            source="vlm-count",
            config="main",
            filters=[],
            whole=whole,
        ),
    }
    run = RunHeader(**fields | header)
    directory = results / get_run_path(run)
    directory.mkdir(parents=True)
    return finish_run(
        directory, run, add_replies(rows, answers), parameters=2_000_000_000, broken=broken, **facts or {}
    )


def build_config_selection(stored, config="main", **changes):
    """Return the row selection of `stored` as if the dataset builder had generated it, for `store_run(dataset=...)`."""
    build = Build(config=config, seed=0, layouts_per_count=1, rows=1, fingerprint="0")
    fingerprint = compute_digest([stored.run.dataset.fingerprint, config, changes])[:16]
    return stored.run.dataset.model_copy(
        update={"build": build, "config": config, "fingerprint": fingerprint} | changes
    )


def store_broken_run(results, rows, reweight, baseline):
    """Store an aborted run: the baseline's dataset, but only 12 rows, none of them with a count."""
    sample = rows[:12]
    options = {"baseline": baseline, "dataset": baseline.run.dataset, "broken": "it gave a count in 0 of 12 rows"}
    return store_run(results, sample, np.full(len(sample), np.nan), baseline.run.model, reweight, **options)


def store_refusing_run(results, rows, model):
    """Store correct answers, except that the server refused count 50 and a follow-up answered 3 for count 1."""
    is_refused, is_followed_up = rows["count"] == 50, rows["count"] == 1
    rows = rows.assign(
        refusal=pd.Series("content_filter", rows.index).where(is_refused),
        follow_up=pd.Series("3", rows.index).where(is_followed_up),
        follow_up_cut_off=pd.Series(False, rows.index, "boolean").where(is_followed_up),
    )
    return store_run(results, rows, rows["count"].mask(is_refused | is_followed_up), model)


def store_sweep(directory):
    """Store a sweep whose best eligible run has an MRCE of 1, and whose ineligible runs all have a lower one."""
    rows = build_grid_rows(range(1, 13))
    counts = rows["count"]
    baseline = store_run(directory, rows, 4 * counts, "org/model")

    def store_intervention(spec, answers, **header):
        return store_run(directory, rows, answers, "org/model", spec, baseline, **header)

    trained = {"trained_on": "200 train rows"}
    control = store_intervention("tuned:control=output", counts + 1, role="control", **trained)
    store_intervention("amplify:factor=2,layers=late", 2 * counts)
    store_intervention("amplify:factor=2,layers=early", 3 * counts)
    store_intervention("mask", counts + 1, uses_ground_truth=True)
    store_intervention("tuned", counts, control_ids=[control.run.run_id], **trained)
    store_intervention("focus", counts.where(counts > 3))
    store_intervention("var", counts + 1, facts={"unchanged": "no token was a sink", "share_changed": 0.0})
    return baseline
