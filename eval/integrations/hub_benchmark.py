"""Runs as the Hub's native benchmark results: `.eval_results/*.yaml` files for a model's repo."""

import logging
from pathlib import Path

import yaml
from huggingface_hub import EvalResultEntry, eval_result_entries_to_yaml

from dataset_builder.card import Build, download_builds
from dataset_builder.defaults import SPLIT
from eval.runs.schema import Run
from eval.runs.store import Paths, deduplicate_runs, find_runs
from vlm_count.errors import UserError
from vlm_count.files import write_atomically
from vlm_count.hub import Repo

logger = logging.getLogger(__name__)

RESULTS_DIRECTORY = ".eval_results"


def export_eval_results(runs: Paths, benchmark: str, out: str | Path, send: bool = False) -> list[str]:
    """Write runs as results of a benchmark on the Hub. A run that is no plain result of the benchmark is skipped.

    Args:
        runs: Runs, or directories that hold them.
        benchmark: The dataset repo to which the dataset was pushed, as OWNER/NAME.
        out: The directory in which `MODEL/.eval_results/` is written for each model.
        send: Whether to also open a pull request on each model's repo. Anyone who can see the model can read it.

    Returns:
        The path of each file, and the URL of each pull request.
    """
    stored_runs, repo = deduplicate_runs(find_runs(runs)), Repo(benchmark)
    listing = repo.list_files()
    builds = {build.config: build for build in download_builds(repo, listing) if build.split == SPLIT}
    if not builds:
        raise UserError(f"{benchmark} is not a dataset that `python -m dataset_builder --push-to-hub` published.")
    files_by_model: dict[str, dict[str, bytes]] = {}
    for run in (stored.run for stored in stored_runs):
        if reason := _find_exclusion_reason(run, builds):
            logger.warning(f"Skipping {run.label} ({run.run_id}): {reason}.")
            continue
        entry = EvalResultEntry(
            dataset_id=benchmark,
            task_id=run.dataset.config,
            value=round(100 * run.metrics.accuracy, 2),
            dataset_revision=listing.commit,
            date=run.finished.date().isoformat(),
            notes=_describe_run(run),
        )
        path = f"{RESULTS_DIRECTORY}/vlm-count-{run.dataset.config}-{run.run_id}.yaml"
        text = yaml.safe_dump(eval_result_entries_to_yaml([entry]), sort_keys=False)
        files_by_model.setdefault(run.origin.model, {})[path] = text.encode()
    if not files_by_model:
        raise UserError(f"None of the {len(stored_runs)} runs is a result of {benchmark}. The lines above say why.")
    lines = []
    for model, files in files_by_model.items():
        for path, content in files.items():
            output_path = Path(out).expanduser() / model / path
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(output_path) as file:
                file.write(content)
            lines.append(str(output_path))
    if send:
        lines += [_open_pull_request(Repo(model, "model"), files) for model, files in files_by_model.items()]
    return lines


def _find_exclusion_reason(run: Run, builds: dict[str, Build]) -> str | None:
    """The Hub shows a value as the model's score on the whole task, with none of our flags."""
    rows, build = run.dataset, builds.get(run.dataset.config)
    reasons = {
        "it is not the plain model": run.role != "baseline" or run.trained_on,
        "its model is not the default branch of a Hub repo": not run.origin.commit or run.origin.revision,
        "its dataset is not the benchmark's": not (
            build and rows.build and rows.build.fingerprint == build.fingerprint
        ),
        "it has only a sample of the rows": not rows.whole,
        "it has custom prompts": rows.prompts or rows.instruction is not None or run.setup.system_prompt is not None,
        "it has a custom parser": run.parser,
        "its decoding is not greedy": not run.setup.is_greedy,
        "too many of its replies were cut off": run.metrics.cut_off_rate and not run.metrics.can_be_ranked,
        "some of its replies lack their follow-up": run.metrics.unasked_rate,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _describe_run(run: Run) -> str:
    metrics, setup = run.metrics, run.setup
    notes = ["accuracy in percent"]
    if metrics.mrce is not None:
        interval = " [{:.3f}, {:.3f}]".format(*metrics.mrce_interval) if metrics.mrce_interval else ""
        notes.append(f"MRCE {metrics.mrce:.3f}{interval} (lower is better)")
    notes += [f"{metrics.answer_rate:.1%} answered", setup.dtype]
    notes += [f"{name}={value}" for name, value in (setup.processor_args | setup.template_args).items()]
    return "; ".join([*notes, f"model commit {run.origin.commit}"])


def _open_pull_request(repo: Repo, files: dict[str, bytes]) -> str:
    repo.check_writable(create_pr=True)
    listing = repo.list_files()
    sent_paths = listing.files.keys() | repo.list_proposed_files(listing).keys()
    if not (new_files := {path: content for path, content in files.items() if path not in sent_paths}):
        return f"{repo.id} already has these results, or your pull request with them."
    return repo.create_commit(new_files, f"Add {Path(min(new_files)).stem}", create_pr=True)
