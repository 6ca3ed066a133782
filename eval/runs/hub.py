"""Push runs and diagnoses to a Hub repo, with private data redacted: the seed, file names and custom columns.

Each has a separate path and there is no index file, so concurrent pushes never conflict.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from huggingface_hub import DatasetCardData
from more_itertools import constrained_batches

from dataset_builder.card import CARD_FILE
from dataset_builder.defaults import DEFAULT_SEED, SPLIT
from eval.data.prompts import list_template_fields
from eval.metrics.probabilities import PROBABILITIES
from eval.metrics.summary import BREAKDOWNS, SHARE_COLUMNS
from eval.runs.diagnoses import DIAGNOSIS_FILE, StoredDiagnosis, find_diagnoses
from eval.runs.schema import RowSelection, Run
from eval.runs.store import (
    PREDICTIONS_FILE,
    RUN_FILE,
    SHARED_COLUMNS,
    Paths,
    StoredRun,
    deduplicate_runs,
    find_runs,
    get_run_path,
    read_run_file,
    serialize_run,
)
from eval.scoring.parser import FOLLOW_UP_COLUMNS
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest
from vlm_count.hub import Listing, Repo
from vlm_count.names import as_list, normalize_name

logger = logging.getLogger(__name__)

WITHHELD = "(withheld)"
# The Hub allows as few as 128 commits an hour, and advises at most 100 files in each. A run has two.
MAX_RUNS_PER_COMMIT, MAX_BYTES_PER_COMMIT = 49, 200_000_000
_GENERATED_ID = re.compile(r"row-\d+|[0-9a-f]{16}")  # a row index, or a pixel digest
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,})")


def redact_run(run: Run, rows: pd.DataFrame) -> tuple[Run, pd.DataFrame, list[str]]:
    """Return `run` and its predictions `rows` without private data, and what was removed. No score changes."""
    redactions = []
    if "refusal" in rows and rows["refusal"].notna().any():
        rows = rows.assign(refusal=rows["refusal"].where(rows["refusal"].isna(), WITHHELD))
        redactions.append("the server's messages")
    if build := run.dataset.build:
        if build.seed in (DEFAULT_SEED, None):
            return run, rows, redactions
        dataset = run.dataset.model_copy(update={"build": build.model_copy(update={"seed": None}), "withheld": True})
        return run.model_copy(update={"dataset": dataset}), rows, [*redactions, "the seed"]

    public_columns = [*SHARED_COLUMNS, "example_number", "read_from", *FOLLOW_UP_COLUMNS, *SHARE_COLUMNS]
    if run.probabilities:
        public_columns.append(PROBABILITIES)
    redactions += [f"the column {name}" for name in rows if name not in public_columns]
    anonymized_ids = anonymize_ids(rows)
    redactions += [f"the names in {name}" for name in anonymized_ids]
    questions = redact_questions(run.dataset, rows)
    redactions += [] if questions.equals(rows["question"]) else ["what those columns filled into your prompts"]
    layouts = run.per_layout.layout_id
    if "layout_id" in anonymized_ids and len(layouts) == run.metrics.layouts:  # else they are pooled into named blocks
        layouts = sorted(anonymized_ids["layout_id"].unique())
    public_names = set(map(normalize_name, public_columns)) - set(map(normalize_name, anonymized_ids))
    filters = [
        text if normalize_name(text.partition("=")[0]) in public_names else WITHHELD for text in run.dataset.filters
    ]
    dataset_changes: dict[str, object] = {"filters": filters, "withheld": True}
    if run.dataset.class_names:
        dataset_changes["class_names"] = {WITHHELD: WITHHELD}
        redactions.append("the original class names")
    if run.dataset.group_pattern:  # it may quote part of a file name
        dataset_changes["group_pattern"] = WITHHELD
        redactions.append("the group pattern")
    changes = {
        "dataset": run.dataset.model_copy(update=dataset_changes),
        "breakdowns": {name: groups for name, groups in run.breakdowns.items() if name in BREAKDOWNS},
        "per_layout": run.per_layout.model_copy(update={"layout_id": layouts}),
    }
    public_rows = rows.assign(**anonymized_ids, question=questions)[rows.columns.intersection(public_columns)]
    return run.model_copy(update=changes), public_rows, redactions


def redact_questions(dataset: RowSelection, rows: pd.DataFrame) -> pd.Series:
    """Return the questions of `rows`, with the unfilled template of `dataset` wherever it uses a custom column.

    The `label` column is not private, because every default question contains it.
    """
    private = {normalize_name(name) for name in rows if name not in (*SHARED_COLUMNS, "label")}
    prompts = (dataset.prompts or {}).items()
    private_templates = {
        name: template
        for name, template in prompts
        if private & set(map(normalize_name, list_template_fields(template)))
    }
    return rows["question"].mask(
        rows["prompt_level"].isin(private_templates), rows["prompt_level"].map(private_templates)
    )


def anonymize_ids(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Return numbers for each id column of `rows` that holds custom ids, which are often file names.

    The numbers keep the sort order of the ids, so confidence intervals do not change.
    """
    base_ids = [text.removesuffix(f"-{prompt}") for text, prompt in zip(rows["id"], rows["prompt_level"], strict=True)]
    ids = rows[["layout_id", "image_id"]].assign(id=base_ids)
    return {
        name: pd.Series(pd.factorize(rows[name], sort=True)[0], rows.index).map("{:09d}".format)
        for name in ("id", "layout_id", "image_id")
        if not ids[name].str.fullmatch(_GENERATED_ID).all()
    }


@dataclass(frozen=True)
class Upload:
    """The content to push for one run, with a description of each redaction."""

    run: Run
    rows: pd.DataFrame
    redactions: list[str]

    @classmethod
    def from_stored_run(cls, stored: StoredRun, include_private: bool) -> Upload:
        """Read `stored`, and redact it unless `include_private` is set."""
        rows = stored.read_predictions()
        origin = stored.run.origin.model_copy(update={"parent_directory": None})  # it may be a user name
        run = stored.run.model_copy(update={"origin": origin})
        return cls(run, rows, []) if include_private else cls(*redact_run(run, rows))

    def collect_texts(self) -> dict[str, str]:
        """Return all of its text, by location."""
        columns = self.rows.select_dtypes("str")
        texts = {f"the column {name}": "\n".join(map(str, cells.unique())) for name, cells in columns.items()}
        return texts | {RUN_FILE: self.run.model_dump_json()}

    def __str__(self) -> str:
        build = self.run.dataset.build
        seed = f", its seed {build.seed}" if build and build.seed is not None else ""
        text = (
            f"Sending settings and scores, the dataset's name {self.run.dataset.source!r}{seed}, "
            f"and the columns {', '.join(self.rows)}."
        )
        return (
            f"{text}\nLeft out: {', '.join(self.redactions)}. --include-private sends these too."
            if self.redactions
            else text
        )


@dataclass(frozen=True)
class _Directory:
    """The files of one run or diagnosis, and their directory in the repo."""

    path: str
    files: dict[str, bytes]

    def count_bytes(self) -> int:
        return sum(map(len, self.files.values()))


def push_runs(
    runs: Paths, repo_id: str, public: bool = False, create_pr: bool = False, include_private: bool = False
) -> list[str]:
    """Upload runs and diagnoses to a dataset repo on the Hub, in as few commits as possible.

    Args:
        runs: Runs, or directories that hold runs or diagnoses.
        repo_id: The repo, as OWNER/NAME. It is created if it is missing.
        public: Whether a new repo is public.
        create_pr: Whether to open a pull request, for a repo of another user.
        include_private: Whether to send a private seed, file names and custom columns to any repo. By default they go
            only to a private repo that the user owns.

    Returns:
        One status line for each run or diagnosis.
    """
    (stored_runs, diagnoses), repo = _find_uploads(runs), Repo(repo_id)
    sends_private = include_private or (not create_pr and repo.is_private_to_user(if_new=not public))
    descriptions: dict[str, None] = {}
    for stored in stored_runs:  # each is read again for its commit, so that memory does not grow with the run count
        upload = Upload.from_stored_run(stored, sends_private)
        check_no_secrets(upload.collect_texts(), stored.folder)
        descriptions[str(upload)] = None
    for directory, diagnosis in diagnoses.items():
        check_no_secrets({DIAGNOSIS_FILE: diagnosis.model_dump_json()}, directory)
        descriptions[
            "Sending the findings, scores, question and settings of each diagnosis, with its dataset's name and labels."
        ] = None
    repo.check_writable(public, create_pr)
    logger.info("\n".join(descriptions))
    listing = repo.list_files()
    proposed_files = repo.list_proposed_files(listing) if create_pr else {}
    lines: dict[str, str] = {}  # by path, in input order; a new directory's line is set after its commit

    def iter_new_directories() -> Iterator[_Directory]:
        for stored in stored_runs:
            upload, path = Upload.from_stored_run(stored, sends_private), get_run_path(stored.run)
            if url := proposed_files.get(f"{path}/{RUN_FILE}"):
                lines[path] = f"{path} is already in {url}."
            elif f"{path}/{RUN_FILE}" in listing.files and not _should_replace(
                upload.run, repo.download_file(f"{path}/{RUN_FILE}", listing.commit)
            ):
                lines[path] = f"{path} is already in {repo.id}."
            else:
                lines[path] = ""
                yield _Directory(path, serialize_run(upload.run, upload.rows))
        for diagnosis in diagnoses.values():
            file = f"{diagnosis.path}/{DIAGNOSIS_FILE}"
            if file in listing.files or file in proposed_files:
                lines[diagnosis.path] = f"{diagnosis.path} is already in {proposed_files.get(file, repo.id)}."
            else:
                lines[diagnosis.path] = ""
                yield _Directory(diagnosis.path, {DIAGNOSIS_FILE: diagnosis.model_dump_json().encode()})

    for batch in constrained_batches(
        iter_new_directories(), MAX_BYTES_PER_COMMIT, MAX_RUNS_PER_COMMIT, _Directory.count_bytes, strict=False
    ):
        url = _commit_directories(batch, repo, listing, create_pr)
        lines |= {directory.path: f"Pushed {directory.path}: {url}" for directory in batch}
    return list(lines.values())


def _find_uploads(paths: Paths) -> tuple[list[StoredRun], dict[Path, StoredDiagnosis]]:
    """A path needs to hold a run only if it holds no diagnosis."""
    run_paths = []
    diagnoses: dict[Path, StoredDiagnosis] = {}
    for path in (Path(path).expanduser() for path in as_list(paths)):
        diagnoses |= (path_diagnoses := find_diagnoses(path))
        if not path_diagnoses or any(path.rglob(RUN_FILE)):
            run_paths.append(path)
    return deduplicate_runs(find_runs(run_paths)), diagnoses


def _commit_directories(directories: Sequence[_Directory], repo: Repo, listing: Listing, create_pr: bool) -> str:
    paths = [directory.path for directory in directories]
    files = {
        f"{directory.path}/{name}": content for directory in directories for name, content in directory.files.items()
    }
    if not create_pr and CARD_FILE not in listing.files:
        files[CARD_FILE] = _build_card().encode()
    # A retry finds its pull request by the title, so the title must identify the batch.
    others = f" and {len(paths) - 1} more ({compute_digest(paths)[:8]})" if len(paths) > 1 else ""
    return repo.create_commit(files, f"Add {paths[0]}{others}", create_pr=create_pr)


def _should_replace(run: Run, published_path: Path) -> bool:
    """Replace only with a newer scorer version, more rows, more follow-ups or less redaction."""

    def rank_run(run: Run) -> tuple[int, float, bool]:
        return run.metrics.n, -run.metrics.unasked_rate, not run.dataset.withheld

    published_run = read_run_file(published_path.parent)
    if run.scorer_version != published_run.scorer_version:
        return run.scorer_version > published_run.scorer_version
    if isinstance(published_run, Run):
        return rank_run(run) > rank_run(published_run)
    # Both have an earlier scorer version and a custom parser. Their follow-ups cannot be compared from `run.json`.
    return (run.metrics.n, not run.dataset.withheld) > (published_run.metrics.n, not published_run.dataset.withheld)


def check_no_secrets(texts: dict[str, str], directory: Path) -> None:
    """Raise `UserError` if any of `texts`, by location, holds a token or a path. `directory` is their source.

    A run records no paths or tokens itself, but custom names, prompts and columns might contain some.
    """
    local_paths = [str(path) for path in (Path.home(), Path.cwd(), *directory.resolve().parents[2:3]) if path.name]
    path_pattern = re.compile("|".join(rf"(?<![\w/]){re.escape(path)}[/\\]" for path in local_paths) or "(?!)")
    for location, text in texts.items():
        if secret := "a token" if _TOKEN.search(text) else "a local path" if path_pattern.search(text) else None:
            raise UserError(
                f"{directory} was not pushed: {location} holds {secret}. Take it out of your names, prompts or columns."
            )


def _build_card() -> str:
    header = DatasetCardData(
        pretty_name="vlm-count results",
        license="mit",
        tags=["vlm-count"],
        configs=[
            {
                "config_name": "default",
                "data_files": [{"split": SPLIT, "path": f"*/*/{PREDICTIONS_FILE}"}],
                "columns": SHARED_COLUMNS,  # the other columns differ between datasets
            }
        ],
    )
    return f"""---
{header.to_yaml()}
---

# vlm-count results

How well vision-language models count. Each run is a folder, `<model>/<run id>/`:

- `{RUN_FILE}`: its scores, and the settings needed to repeat it.
- `{PREDICTIONS_FILE}`: each question's reply, the count read from it, and the true count.

A model's diagnoses, which say where it loses the count, are `<model>/diagnosis-<id>/{DIAGNOSIS_FILE}`.

`load_dataset("OWNER/NAME", split="{SPLIT}")` gives the predictions of all runs, told apart by `run_id`.

To add a run, use `python -m eval --model ID --push-to-hub OWNER/NAME --create-pr`.
"""
