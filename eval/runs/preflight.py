"""Checks on a few rows before a run: that no intervention breaks the model, and that a server's model is unchanged."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
from more_itertools import interleave_longest, take

from eval.data.loader import SampleSet
from eval.distributed import ProcessGroup
from eval.engine.types import Backend, Engine, GenerationRequest
from eval.metadata import RunSettings
from eval.runs.inference import build_jobs, load_answered_rows
from eval.runs.plan import RunPlan
from eval.runs.resume import find_earlier_baselines, read_stored_entries
from eval.scoring.parser import Parser, parse_replies
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest

logger = logging.getLogger(__name__)

MIN_PREFLIGHT_IMAGES, MIN_PREFLIGHT_ROWS = 4, 16
PREFLIGHT_MAX_TOKENS = 48
ABORT_ANSWER_RATE_THRESHOLD = 0.1
MIN_BASELINE_ANSWER_RATE = 0.5  # below it, missing counts are not attributed to the intervention
PreflightRunner = Callable[[list[RunPlan], int], None]  # generates the preflight rows of runs, with a token limit
IDENTITY_CHECK_ROW_COUNT = 64
IDENTITY_CHECK_ATTEMPTS = 3  # for a row that differs, since batching makes a server's rounding vary
MAX_NONDETERMINISTIC_FRACTION = 0.25  # of the rows; those on which a server's replies vary give no evidence
Reply = tuple[str, bool]  # the text, and whether it was cut off
Replies = dict[str, list[Reply]]  # by row id


def select_preflight_samples(samples: SampleSet) -> SampleSet:
    """Select a few images of `samples`, spread over the counts, with all their rows so that none is encoded twice."""
    images = samples.image_digests[samples.rows["count"].sort_values(kind="stable").index].unique()
    image_count = max(MIN_PREFLIGHT_IMAGES, math.ceil(MIN_PREFLIGHT_ROWS * len(images) / len(samples.rows)))
    selected_images = images[np.linspace(0, len(images) - 1, image_count).round().astype(int)]
    return samples.select_rows(samples.image_digests.isin(selected_images))


def find_broken_interventions(
    samples: SampleSet,
    baseline: RunPlan,
    plans: list[RunPlan],
    parser: Parser,
    run_preflight: PreflightRunner,
    processes: ProcessGroup,
) -> dict[RunPlan, str]:
    """Find the runs whose answer rate on a few rows is at most `ABORT_ANSWER_RATE_THRESHOLD`.

    Args:
        samples: The preflight rows.
        baseline: The run without an intervention.
        plans: The unfinished runs, including `baseline` if it is unfinished.
        parser: The parser of the replies.
        run_preflight: Generates the replies to `samples`.
        processes: Only rank 0 reads the checkpoints, since other machines may see them late.

    Returns:
        The evidence against each broken run.
    """

    def load_predictions(plan: RunPlan) -> pd.DataFrame:
        rows = load_answered_rows(samples, plan)
        return parse_replies(rows, rows["cut_off"], parser)

    def count_answers(plan: RunPlan) -> int:
        return int(load_predictions(plan)["prediction"].notna().sum())

    def find_failing_plans() -> list[RunPlan]:
        max_answer_count = ABORT_ANSWER_RATE_THRESHOLD * row_count
        return [
            plan
            for plan in plans
            if plan.intervention
            and processes.broadcast_from_rank_zero(partial(count_answers, plan)) <= max_answer_count
        ]

    def describe_evidence(plan: RunPlan) -> str:
        return (
            f"{count_answers(plan)} of {row_count} trial replies gave a count within {max_tokens} tokens, against the "
            f"baseline's {count_answers(baseline)}; one begins {load_predictions(plan)['reply'].iloc[-1][:40]!r}"
        )

    row_count = len(samples.rows)
    run_preflight(plans, PREFLIGHT_MAX_TOKENS)
    if processes.broadcast_from_rank_zero(partial(count_answers, baseline)) < MIN_BASELINE_ANSWER_RATE * row_count:
        return {}
    # One token for each character of the baseline's longest answer allows three or four times its length.
    max_reply_length = processes.broadcast_from_rank_zero(
        lambda: load_predictions(baseline).dropna(subset="prediction")["reply"].str.len().max()
    )
    max_tokens = max(PREFLIGHT_MAX_TOKENS, int(max_reply_length))
    if (failing_plans := find_failing_plans()) and max_tokens > PREFLIGHT_MAX_TOKENS:
        run_preflight(failing_plans, max_tokens)
    return {plan: processes.broadcast_from_rank_zero(partial(describe_evidence, plan)) for plan in find_failing_plans()}


def resolve_server_settings(backend: Backend, samples: SampleSet, new_plan: RunPlan, assume_same: bool) -> RunSettings:
    """Return the settings of a stored run of the same served model, or else those of `new_plan`.

    A server does not identify its weights, so `backend` generates some of `samples` again for comparison, unless
    `assume_same` is set.
    """
    engine, requested = backend.start_engine(), new_plan.header
    replies: Replies = defaultdict(list)

    def collect_replies(ids: set[str], attempt_count: int) -> Replies:
        for attempt in range(attempt_count):
            pending_ids = {row_id for row_id in ids if len(replies[row_id]) == attempt}
            _append_replies(engine, samples, new_plan, pending_ids, replies)
        return replies

    for directory, header in reversed(find_earlier_baselines(new_plan.directory.parent, requested.model).items()):
        # `is_repeatable` is measured by each command, and may vary on one server.
        measured = requested.setup.model_dump(include={"weights", "is_repeatable"})
        has_same_settings = header.setup.model_copy(update=measured) == requested.setup
        if not has_same_settings or header.dataset.fingerprint != requested.dataset.fingerprint:
            continue
        if assume_same and header.setup.is_greedy and not requested.setup.is_greedy:
            logger.warning(f"Not reusing {directory}: it is marked as greedy, and the server's replies now vary.")
            continue
        if assume_same:
            return header.setup
        if header.setup.weights.startswith(backend.addresses):
            entries = [entry for entry in read_stored_entries(directory).values() if not entry.get("refusal")]
            stored_replies = {entry["id"]: (entry["reply"], entry["cut_off"]) for entry in entries}
            mismatch = _describe_mismatch(stored_replies, collect_replies)
            if mismatch is None:
                return header.setup
        else:
            mismatch = "it was served at another address, or as another revision"
        logger.warning(f"Not reusing {directory}: {mismatch}. If the model is the same, --assume-same-model reuses it.")
    return requested.setup


def _append_replies(engine: Engine, samples: SampleSet, plan: RunPlan, ids: set[str], replies: Replies) -> None:
    jobs = build_jobs(samples, {plan: ids}, ProcessGroup(), GenerationRequest("", ""))
    with closing(engine.run_jobs(jobs)) as outputs:
        for output in outputs:
            if output.refusal and output.refusal.is_transient:
                raise UserError(f"The server failed on {output.request.id}: {output.refusal.reason}")
            replies[output.request.id].append((output.text, output.cut_off))


def _describe_mismatch(stored: dict[str, Reply], collect_replies: Callable[[set[str], int], Replies]) -> str | None:
    """Return None if the server's replies are consistent with the `stored` ones."""
    sample_ids = _select_diverse_ids(stored)
    replies = collect_replies(sample_ids, 1)
    differing_ids = {row_id for row_id in sample_ids if stored[row_id] not in replies[row_id]}
    if len(differing_ids) <= len(sample_ids) / 2:  # rounding cannot explain more, so a retry would be wasted
        replies = collect_replies(differing_ids, IDENTITY_CHECK_ATTEMPTS)
        differing_ids = {row_id for row_id in differing_ids if stored[row_id] not in replies[row_id]}
    is_nondeterministic = all(len(set(replies[row_id])) > 1 for row_id in differing_ids)
    if is_nondeterministic and len(differing_ids) <= MAX_NONDETERMINISTIC_FRACTION * len(sample_ids):
        return None
    return f"of {len(sample_ids)} rows that were asked again, {len(differing_ids)} got other replies"


def _select_diverse_ids(stored: dict[str, Reply]) -> set[str]:
    """Cover as many distinct replies as possible, because two models may have the same most frequent one."""
    ids_by_reply = defaultdict(list)
    for row_id in sorted(stored, key=compute_digest):
        ids_by_reply[stored[row_id]].append(row_id)
    return set(take(IDENTITY_CHECK_ROW_COUNT, interleave_longest(*ids_by_reply.values())))
