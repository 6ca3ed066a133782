"""Which stored runs can be compared: those on the same rows or the same images, with their baselines."""

import re

import pandas as pd

from eval.metrics.paired import QUESTION_KEY, index_questions
from eval.runs.store import RUN_FILE, StoredRun, read_run
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest

SETTING_NAMES = {  # the `RunSettings` fields that a user sets
    "system_prompt": "system prompt",
    "processor_args": "processor options",
    "template_args": "template options",
    "max_new_tokens": "token budget",
    "dtype": "dtype",
}


def group_runs_by_rows(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    """Group `runs` by the fingerprint of their dataset rows. All must have the same scorer."""
    if len({stored.run.scorer for stored in runs}) > 1:
        raise UserError(
            "These runs were scored by different versions or parsers. Run `python -m eval rescore` on them first."
        )
    grouped: dict[str, list[StoredRun]] = {}
    for stored in runs:
        grouped.setdefault(stored.run.dataset.fingerprint, []).append(stored)
    return grouped


def add_baselines(runs: list[StoredRun], required: bool = True) -> list[StoredRun]:
    """Return `runs` followed by their missing baselines, read from sibling directories.

    If `required`, a baseline that does not exist raises `UserError`.
    """
    all_runs = list(runs)
    for stored in runs:
        if (baseline_id := stored.run.baseline_id) and not any(
            stored.run.has_baseline(other.run) for other in all_runs
        ):
            if (stored.folder.parent / baseline_id / RUN_FILE).is_file():
                all_runs.append(read_run(stored.folder.parent / baseline_id))
            elif required:
                raise UserError(
                    f"The baseline {baseline_id} of {stored.folder} is not beside it. That is the run without the "
                    "reweighting. Add its directory to runs."
                )
    return all_runs


def read_questions(stored: StoredRun) -> pd.DataFrame:
    """Read the predictions of `stored`, with the columns of `QUESTION_KEY` that pair them across prompts."""
    return index_questions(stored.read_predictions(), is_drawn=stored.run.dataset.build is not None)


def group_runs_by_images(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Group `runs` by their images and each question's true count, preserving their order."""
    row_groups = list(group_runs_by_rows(runs).values())
    if len(row_groups) == 1:
        return row_groups
    groups: list[tuple[set[tuple[str, str]], set[StoredRun]]] = []
    for group_runs in row_groups:
        identities, members = _identify_images(group_runs), set(group_runs)
        for other in [group for group in groups if group[0] & identities]:
            groups.remove(other)
            identities, members = identities | other[0], members | other[1]
        groups.append((identities, members))
    ordered = [[stored for stored in runs if stored in members] for _, members in groups]
    return sorted(ordered, key=lambda group_runs: runs.index(group_runs[0]))


def _identify_images(runs: list[StoredRun]) -> set[tuple[str, str]]:
    """Return identities of the images of `runs`, which have equal rows.

    Runs that share an identity have the same images under the same ids. Older runs have no image fingerprint. An id
    then identifies an image only if it is a pixel digest or comes from the same build, because another seed generates
    other images under the same ids.
    """
    complete_runs = [stored for stored in runs if not stored.run.broken]
    if not complete_runs:
        return set()
    rows, build = read_questions(complete_runs[0])[QUESTION_KEY].drop_duplicates(), complete_runs[0].run.dataset.build
    ids = compute_digest(sorted(zip(rows["image_id"].tolist(), rows["count"].tolist(), strict=True)))
    sources = {stored.run.dataset.pictures for stored in complete_runs} | {build.fingerprint if build else None}
    if all(re.fullmatch("[0-9a-f]{16}", name) for name in rows["image_id"].tolist()):
        sources.add("pixels")
    return {(ids, source) for source in sources if source}


def list_setting_differences(stored: StoredRun, reference: StoredRun) -> list[str]:
    """List what differs between `stored` and `reference`, two runs on the same images, and can change replies."""
    run, reference_run = stored.run, reference.run
    differences = (
        ["model"] if run.setup.weights != reference_run.setup.weights or run.model != reference_run.model else []
    )
    if run.dataset.fingerprint != reference_run.dataset.fingerprint:
        differences.append(
            "wording" if _read_question_set(stored) != _read_question_set(reference) else "masks or other columns"
        )
    return differences + [
        name for key, name in SETTING_NAMES.items() if getattr(run.setup, key) != getattr(reference_run.setup, key)
    ]


def _read_question_set(stored: StoredRun) -> set[tuple[str, str]]:
    rows = stored.read_predictions(["image_id", "question"])
    return set(zip(rows["image_id"].tolist(), rows["question"].tolist(), strict=True))
