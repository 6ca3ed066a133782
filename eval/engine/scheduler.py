"""Scheduling: continuous batching on cached prefixes, and expansion of requests that no cache mode runs directly."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from more_itertools import map_reduce, peekable

from eval.engine.batch import Batch, score_branch_points
from eval.engine.inputs import PreparedImage, get_image_transform
from eval.engine.memory import BatchLimits
from eval.engine.prefill import prefill_batches
from eval.engine.sequence import EngineContext, FinishedSequences, advance_sequences
from eval.engine.stop_criteria import BranchPoint
from eval.engine.types import GenerationRequest, Job, Request, RequestOutput
from eval.hooks.attention import install_hooks
from eval.interventions.step import BaselineReply
from eval.models.architectures import RECURRENT_LAYERS
from vlm_count.errors import UserError

MAX_WIDTH_RATIO = 2  # between batches that are joined; beyond it, the result would be mostly padding
VISION_PASSES_PER_ROUND = 4  # before decoding starts, so that replies reach the checkpoint steadily
MAX_DEFERRED_JOBS = 16
BranchedOutput = tuple[RequestOutput, BranchPoint | None]  # with its branch point, if that is still to be scored


def generate_with_prefix_cache(context: EngineContext, images: Iterable[PreparedImage]) -> FinishedSequences:
    """Run the requests of `images` in `context`. New rows join as others finish, so a long reply blocks nothing."""
    # The short self-check would not reach the end of an attention chunk, so only known mask types are trusted.
    if unknown_types := set(context.decoder.layer_types) - {"full_attention", "sliding_attention"} - RECURRENT_LAYERS:
        raise UserError(f"The decoder has {min(unknown_types)} layers.")
    with install_hooks(context.model):
        waiting = peekable(prefill_batches(context, images))
        running: list[Batch] = []
        while running or waiting:
            request_count = _count_requests(running)
            for batch in _admit_batches(waiting, context.limits, context.limits.requests - request_count):
                request_count += batch.request_count
                # The questions' text runs apart from the decoding rows, which would be padded to its length.
                yield from _advance_batch(context, batch)
                running.append(batch)
            while (running := _merge_batches(running)) and _count_requests(running) > request_count // 2:
                yield from _advance_batch(context, max(running, key=lambda batch: batch.request_count))


def _count_requests(batches: list[Batch]) -> int:
    return sum(batch.request_count for batch in batches)


def _admit_batches(waiting: peekable[Batch], limits: BatchLimits, request_budget: int) -> Iterator[Batch]:
    """Take waiting batches with at most `request_budget` requests in all, joined up to the size of one pass."""
    pixel_budget = VISION_PASSES_PER_ROUND * limits.pixel_values
    admitted: list[Batch] = []
    while (
        waiting
        and waiting.peek().request_count <= request_budget
        and (pixel_budget >= 0 or not waiting.peek().pixel_values)
    ):
        batch = next(waiting)
        request_budget, pixel_budget = request_budget - batch.request_count, pixel_budget - batch.pixel_values
        candidates = [*admitted, batch]
        can_join = all(not other.layer_reuse and _can_join_batches(other, batch) for other in candidates)
        if admitted and not (can_join and sum(other.pending_token_count for other in candidates) <= limits.tokens):
            yield Batch.from_batches(admitted)
            admitted = []
        admitted.append(batch)
    if admitted:
        yield Batch.from_batches(admitted)


def _can_join_batches(first: Batch, second: Batch) -> bool:
    return (first.contrast_batch is None) == (second.contrast_batch is None)


def _merge_batches(batches: list[Batch]) -> list[Batch]:
    """Drop empty batches, and join those of similar width."""
    groups: list[list[Batch]] = []
    active_batches = (batch for batch in batches if batch.rows)
    for batch in sorted(active_batches, key=lambda batch: (batch.contrast_batch is None, batch.keys.width)):
        narrowest = groups[-1][0] if groups else None
        if (
            narrowest
            and _can_join_batches(narrowest, batch)
            and batch.keys.width <= MAX_WIDTH_RATIO * narrowest.keys.width
        ):
            groups[-1].append(batch)
        else:
            groups.append([batch])
    return [Batch.from_batches(group) for group in groups]


def _advance_batch(context: EngineContext, batch: Batch) -> FinishedSequences:
    branches, logits = batch.run_step(context)
    next_tokens = advance_sequences(context, [branch.sequence for branch in branches], logits)
    for branch, token in zip(branches, next_tokens, strict=True):
        branch.append_token(token)
    finished_branches = [branch for branch in branches if branch.sequence.output]
    if not context.decoder.is_recurrent:  # a recurrent state cannot be rewound
        score_branch_points(context, batch, finished_branches)
    yield from (branch.sequence for branch in finished_branches)
    batch.drop_finished(set(finished_branches))


def split_jobs_by_image_transform(jobs: Iterable[Job]) -> Iterator[Job]:
    """Split `jobs` so that each has one image transform, or none.

    Jobs with a transform are deferred and yielded together, since only consecutive similar jobs are batched.
    """
    deferred_jobs: list[Job] = []
    for job in jobs:
        for transform, requests in map_reduce(job.requests, get_image_transform).items():
            if transform:
                deferred_jobs.append(replace(job, requests=requests))
            else:
                yield replace(job, requests=requests)
        if len(deferred_jobs) >= MAX_DEFERRED_JOBS:
            yield from deferred_jobs
            deferred_jobs = []
    yield from deferred_jobs


class AdaptiveRequestExpander:
    """Runs an adaptive request as a baseline and under each of its options at once, so that all share the prefix."""

    def __init__(self) -> None:
        self._expansions: dict[Request, _AdaptiveExpansion] = {}  # by unfinished subrequest

    def expand_job(self, job: Job) -> Job:
        """Replace each adaptive request of `job` with its subrequests."""
        requests: list[Request] = []
        for request in job.requests:
            if request.intervention and request.intervention.adaptation:
                expansion = _AdaptiveExpansion(request)
                self._expansions |= dict.fromkeys(expansion.subrequests, expansion)
                requests += expansion.subrequests
            else:
                requests.append(request)
        return replace(job, requests=requests)

    def resolve_output(self, branched_output: BranchedOutput) -> BranchedOutput | None:
        """Map `branched_output` to the output of the original request, or to None until that is determined."""
        expansion = self._expansions.pop(branched_output[0].request, None)
        return expansion.add_output(branched_output) if expansion else branched_output


class _AdaptiveExpansion:
    """The subrequests of one adaptive request. The baseline's reply selects the option whose output is returned."""

    def __init__(self, request: Request) -> None:
        assert request.intervention
        assert request.intervention.adaptation
        self.request, self.adaptation = request, request.intervention.adaptation
        max_tokens = None if self.adaptation.reads_whole_reply else 1
        self.baseline = GenerationRequest(request.id, request.question, mask=request.mask, max_tokens=max_tokens)
        self.options = [replace(request, intervention=option) for option in request.intervention.options]
        if isinstance(request, GenerationRequest):
            self.options = [
                replace(request, intervention=option.intervention, is_needed=partial(self._is_candidate, index))
                for index, option in enumerate(self.options)
            ]
        self.subrequests = [self.baseline, *self.options]
        self.selected_index: int | None = None
        self.option_outputs: dict[Request, BranchedOutput] = {}

    def _is_candidate(self, index: int) -> bool:
        return self.selected_index in (None, index)

    def add_output(self, branched_output: BranchedOutput) -> BranchedOutput | None:
        """Store a subrequest's `branched_output`, and return the request's output if it is now determined."""
        output = branched_output[0]
        if output.request is self.baseline:
            self.selected_index = self.adaptation.select_option(
                BaselineReply(output.text, output.token_ends, output.log_probs)
            )
        else:
            self.option_outputs[output.request] = branched_output
        if self.selected_index is None or (option := self.options[self.selected_index]) not in self.option_outputs:
            return None
        output, branch_point = self.option_outputs.pop(option)
        return replace(output, request=self.request, resolved_intervention=option), branch_point
