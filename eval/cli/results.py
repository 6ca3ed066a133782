"""The commands that rescore and publish stored runs."""

from pathlib import Path
from typing import Annotated

import typer

from eval.cli.options import PUSH_SWITCHES, Runs
from eval.metadata import GAINS_SUFFIX, MANIFEST_FILE
from vlm_count.errors import UserError


def rescore(
    runs: Runs,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and verify that the scores follow from the replies.")
    ] = False,
    dataset: Annotated[
        str | None, typer.Option(help="The dataset for --check. Default: draw it again from the run's seed.")
    ] = None,
    parser: Annotated[
        str | None,
        typer.Option(
            help="A custom function that reads a reply's count, or built-in for the default parser.",
            metavar="FILE.py:FUNCTION",
        ),
    ] = None,
) -> None:
    """Score stored replies again, with no model."""
    from eval.reports.format import format_number
    from eval.runs.store import find_run_files, rescore_run
    from eval.runs.verify import check_runs

    if not check:
        for directory, stored_run in find_run_files(runs).items():
            before, after = stored_run.metrics.mrce, rescore_run(directory, parser).run.metrics.mrce
            print(f"{directory}: MRCE {format_number(before)} → {format_number(after)}")
        return
    discrepancies = check_runs(runs, dataset, parser)
    for directory, messages in discrepancies.items():
        print(f"{directory}: {'; '.join(messages) or 'verified'}")
    if any(discrepancies.values()):
        raise UserError("Not every run could be verified. The lines above say what differs.")


def push(context: typer.Context, runs: Runs) -> None:
    """Publish finished runs and diagnoses, or one result of `tune`, to a repo on the Hugging Face Hub."""
    if not (repo_id := context.obj.get("push_to_hub")):
        raise UserError("Name the repo with --push-to-hub OWNER/NAME.")
    switches = {name: context.obj.get(name, False) for name in PUSH_SWITCHES}
    if not any(map(_is_tuning, runs)):
        from eval.runs.hub import push_runs

        print(*push_runs(runs, repo_id, **switches), sep="\n")
        return
    if len(runs) > 1:
        raise UserError(f"A tuning gets a repo of its own, so push it alone. Got {len(runs)} paths.")
    from eval.runs.tuning_hub import push_tuning

    print(push_tuning(runs[0], repo_id, **switches))


def _is_tuning(path: Path) -> bool:
    """Decided by file names, because reading a tuning imports torch."""
    return path.suffix == GAINS_SUFFIX or (path.expanduser() / MANIFEST_FILE).is_file()


def export_eval_results(
    runs: Runs,
    benchmark: Annotated[str, typer.Option(help="The repo to which the dataset was pushed.", metavar="OWNER/NAME")],
    out: Annotated[Path, typer.Option(help="Directory for each model's .eval_results files.")],
    send: Annotated[
        bool, typer.Option("--send", help="Also open a pull request with the files on each model's repo.")
    ] = False,
) -> None:
    """Write runs as the Hugging Face Hub's benchmark results, which it shows on a model's page."""
    from eval.integrations import hub_benchmark

    print(*hub_benchmark.export_eval_results(runs, benchmark, out, send), sep="\n")
