"""The engine for a local model: cache mode selection, out-of-memory retries and gradient passes."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import torch
from more_itertools import chunked, spy
from PIL import Image
from torch import Tensor

from eval.config import CacheMode, EngineSettings
from eval.engine import gradients, vision_states
from eval.engine.batch import TokenTree
from eval.engine.cpu_kernels import enable_fast_kernels
from eval.engine.feature_cache import FeatureCache
from eval.engine.hf_generate import generate_text_only
from eval.engine.inputs import InputPrefetcher, PreparedImage, prepare_job
from eval.engine.memory import BatchLimits, compute_batch_limits, get_device_limits, is_out_of_memory, keep_freed_memory
from eval.engine.scheduler import (
    AdaptiveRequestExpander,
    BranchedOutput,
    split_jobs_by_image_transform,
)
from eval.engine.sequence import EngineContext, FinishedSequences, LogitsCallback, SequenceState
from eval.engine.startup import GENERATION_STRATEGIES, StartupResult, run_startup_checks
from eval.engine.stop_criteria import BranchPoint, StopCriteria
from eval.engine.types import GenerationRequest, Job, LogprobRequest, Request, RequestOutput
from eval.hooks.attention import install_hooks
from eval.hooks.bias import without_cudnn_attention
from eval.hooks.context import compute_first_token_states
from eval.hooks.points import HookConfig
from eval.hooks.recorders import Recorder
from eval.hooks.tokens import Tokens
from eval.interventions.spec import (
    GRID_IMAGE_SIZE,
)
from eval.models.architectures import FAMILIES, FIRST_IMAGE, DecoderSpec, get_family
from eval.models.processor import PromptProcessor
from vlm_count.errors import UserError

logger = logging.getLogger(__name__)

JOBS_PER_SCORING_ROUND = 8  # where alternatives need separate passes
SELF_CHECK_BATCH_SIZE = 8


class LocalEngine:
    """Runs requests on a local model, in the fastest cache mode that passes the self-check.

    Args:
        model: A loaded vision-language model.
        prompt_processor: Builds the model's inputs.
        settings: The batch size, the token budget and the fastest permitted cache mode.
        recorders: The default for the `recorders` of `run_jobs`.
        feature_cache: Stores the vision features of `model`. The self-check never uses it.
        startup_result: Replaces the start-up checks.

    Attributes:
        cache_mode: The selected cache mode.
        cache_mode_failures: Why each faster cache mode failed the self-check.
        self_check: The summary of the start-up checks that a run stores.
    """

    def __init__(
        self,
        model: Any,
        prompt_processor: PromptProcessor,
        settings: EngineSettings,
        recorders: Sequence[Recorder] = (),
        feature_cache: FeatureCache | None = None,
        startup_result: StartupResult | None = None,
    ) -> None:
        self.feature_cache = feature_cache
        self.model, self.prompt_processor, self.batch_size = model, prompt_processor, settings.batch_size
        self.stop_criteria = StopCriteria(
            model, prompt_processor.processor.tokenizer, settings.max_new_tokens, prompt_processor.turn_end_id
        )
        self.parameters: int = model.num_parameters()
        self.uses_prefetch = model.device.type != "cpu"  # on a CPU, the model needs every core
        self._default_recorders = tuple(recorders)
        self._first_token_states: Tensor | None = None
        self._should_log_batch_size: bool | None = None  # None until a call has several requests
        if model.device.type == "cpu":
            keep_freed_memory()
        self.startup_result = result = startup_result or self._run_startup_checks(settings.share)
        self.cache_mode, self.self_check, self.cache_mode_failures = result.cache_mode, result.summary, result.failures

    @property
    def decoder(self) -> DecoderSpec:
        """The shape of the model's text decoder."""
        return DecoderSpec.from_config(self.model.config)

    @property
    def tower_layer_count(self) -> int:
        """The number of transformer layers in the model's vision tower."""
        return len(vision_states.find_tower_layers(self.model))

    def run_jobs(
        self,
        jobs: Iterable[Job],
        logits_callback: LogitsCallback | None = None,
        *,
        recorders: Sequence[Recorder] | None = None,
    ) -> Generator[RequestOutput]:
        """Yield each request's output once, in order of completion. Running out of memory halves the batch size.

        Args:
            jobs: The jobs, which are read lazily.
            logits_callback: Called with the request and the logits at each decoding step.
            recorders: Fill each output's `arrays`. None selects those that the engine was created with.
        """
        recorders = self._default_recorders if recorders is None else recorders
        first_jobs, jobs = spy(jobs, 2)
        requests = [request for job in first_jobs for request in job.requests]
        if len(requests) > 1 and self._should_log_batch_size is None:  # `explain` runs one request at a time
            self._should_log_batch_size = True
        has_alternatives = any(isinstance(request, GenerationRequest) and request.alternatives for request in requests)
        if not has_alternatives or (self.cache_mode == "prefix" and not self.decoder.is_recurrent):
            with closing(self._run_expanded_jobs(jobs, logits_callback, recorders)) as outputs:
                yield from (output for output, _ in outputs)
            return
        logger.info("This model's cache cannot be cut back, so each alternative needs a separate pass, which is slow.")
        for job_chunk in chunked(jobs, JOBS_PER_SCORING_ROUND):
            branched_outputs = list(self._run_expanded_jobs(iter(job_chunk), logits_callback, recorders))
            yield from self._score_alternatives(job_chunk, branched_outputs, recorders)

    def generate_text_only(self, request: GenerationRequest) -> RequestOutput:
        """Generate the reply to `request` from a prompt with no image."""
        with self.enable_inference_mode():
            return generate_text_only(self._create_context(), request)

    def compute_vision_states(
        self, images: Iterable[bytes | Path], tower_layers: Sequence[int] = (), with_image_tokens: bool = False
    ) -> Iterator[vision_states.VisionStates]:
        """Yield the vision features of each image, in order. The tower runs only as far as the feature cache requires.

        Args:
            images: Image files or their contents, which are read lazily.
            tower_layers: The tower layers whose output is returned, from 1 to `tower_layer_count`.
            with_image_tokens: Whether to return the image tokens too, which `run_jobs` then finds in the cache.
        """
        feature_cache = self.feature_cache if self.model.config.model_type in FAMILIES else None
        for image in images:
            prepared = self.prepare_job(Job(image, [GenerationRequest("the vision states", "?")]))
            with self.enable_inference_mode():
                states = vision_states.compute_vision_states(
                    self.model, prepared, feature_cache, tower_layers, with_image_tokens
                )
            yield states

    def prepare_job(self, job: Job) -> PreparedImage:
        """Decode and preprocess the image of `job`, and build each request's prompt and hook config."""
        return prepare_job(job, self.prompt_processor, first_token_states=self._get_first_token_states(job))

    @contextmanager
    def enable_inference_mode(self) -> Iterator[None]:
        """Disable gradients, dropout and cuDNN attention, and select the fastest CPU kernels."""
        with _enable_eval_mode(self.model), torch.no_grad(), without_cudnn_attention(), enable_fast_kernels(self.model):
            yield

    @contextmanager
    def enable_gradients(self) -> Iterator[None]:
        """Set up `forward_prefixes` and its backward pass: hooks and gradients on, weights frozen, no dropout."""
        with self.enable_inference_mode(), gradients.freeze_parameters(self.model), install_hooks(self.model):
            yield

    @contextmanager
    def forward_with_grad(
        self,
        image: PreparedImage,
        observer: gradients.AttentionObserver,
        position_count: int = 1,
        reply_prefix: Sequence[int] = (),
    ) -> Iterator[Tensor]:
        """Run one uncached pass that keeps the graph of its activations. Call `backward` inside the block.

        Args:
            image: A prepared job with one request.
            observer: Called with the attention of each layer. It may return a hook for the gradient of its output.
            position_count: The number of final positions whose logits are computed.
            reply_prefix: Tokens to append to the request's prompt.

        Yields:
            The logits, of shape [position_count, vocabulary].
        """
        # In the cache mode "nothing", the engine's own vision pass is not known to equal the model's.
        context = replace(
            self._create_context(), feature_cache=None if self.cache_mode == "nothing" else self.feature_cache
        )
        with (  # without the fast kernels, whose graph would keep float32 copies of half-precision weights
            _enable_eval_mode(self.model),
            torch.no_grad(),
            without_cudnn_attention(),
            gradients.forward_prompt_with_grad(context, image, observer, position_count, reply_prefix) as logits,
        ):
            yield logits

    def prefill(self, job: Job, first_query_kind: int) -> list[gradients.CachedPrefix]:
        """Compute the KV cache of a job's prompts, for `forward_prefixes`. This needs the cache mode "prefix".

        Args:
            job: An image and its questions, with no interventions.
            first_query_kind: An index into `QUERIES`. Tokens of this or a later kind are left uncached.

        Returns:
            One prefix, unless the chat template puts the question before the image.
        """
        with self.enable_inference_mode(), install_hooks(self.model):
            return gradients.compute_cached_prefixes(self._create_context(), self.prepare_job(job), first_query_kind)

    def forward_prefixes(
        self,
        prefixes: Sequence[gradients.CachedPrefix],
        trees: Sequence[Mapping[str, TokenTree]],
        create_hook_config: Callable[[Tokens], HookConfig],
    ) -> list[tuple[Tensor, Tensor]]:
        """Run a tree of replies after each cached question, in one batch. Call this inside `enable_gradients`.

        Args:
            prefixes: Results of `prefill`. They are not modified.
            trees: For each prefix, the reply tree of each of its questions.
            create_hook_config: Builds the hook config of a prefix from its tokens.

        Returns:
            For each question of each prefix, in order, the logits [nodes, vocabulary] and the inputs of the output
            layer [nodes, width], in float32.
        """
        return gradients.forward_cached_prefixes(self._create_context(), prefixes, trees, create_hook_config)

    def forward_job(self, job: Job, trees: Mapping[str, TokenTree]) -> list[tuple[Tensor, Tensor]]:
        """Run the prompts of `job` and the reply `trees` of its questions, with a graph that includes the image tokens.

        Call this inside `enable_gradients`. It returns what `forward_prefixes` does, in the order of the requests.
        """
        return gradients.forward_job(self._create_context(), self.prepare_job(job), trees)

    def _run_startup_checks(self, max_cache_mode: CacheMode) -> StartupResult:
        context = replace(self._create_context(SELF_CHECK_BATCH_SIZE), feature_cache=None)
        with self.enable_inference_mode():
            return run_startup_checks(context, list_cache_modes(self.model.config, max_cache_mode))

    def _create_context(self, batch_size: int = 1) -> EngineContext:
        limits = replace(get_device_limits(self.model), requests=batch_size)
        return EngineContext(
            self.model, self.prompt_processor, self.stop_criteria, limits, feature_cache=self.feature_cache
        )

    def _get_first_token_states(self, job: Job) -> Tensor | None:
        """Compute the states when a job first needs them."""
        is_required = any(request.intervention and request.intervention.reads_first_token for request in job.requests)
        if self._first_token_states is None and is_required:
            [prompt] = self.prompt_processor.process_image(Image.new("RGB", GRID_IMAGE_SIZE), ["?"]).prompts.values()
            first_token = int(prompt.ids[prompt.slots < FIRST_IMAGE][0])
            with self.enable_inference_mode():
                self._first_token_states = compute_first_token_states(self.model, first_token)
        return self._first_token_states

    def _score_alternatives(
        self, jobs: list[Job], branched_outputs: list[BranchedOutput], recorders: Sequence[Recorder]
    ) -> Iterator[RequestOutput]:
        """Complete `branched_outputs` with one `LogprobRequest` for each branch point."""
        logprob_requests = {
            output.request: _build_logprob_request(output.request, branch_point)
            for output, branch_point in branched_outputs
            if branch_point
        }
        scoring_jobs = (
            replace(job, requests=requests)
            for job in jobs
            if (requests := [logprob_requests[request] for request in job.requests if request in logprob_requests])
        )
        log_probs = {
            output.request: output.log_probs for output, _ in self._run_expanded_jobs(scoring_jobs, None, recorders)
        }
        for output, branch_point in branched_outputs:
            if branch_point:
                yield replace(output, alternative_log_probs=log_probs[logprob_requests[output.request]])
            else:
                yield output

    def _run_expanded_jobs(
        self, jobs: Iterator[Job], logits_callback: LogitsCallback | None, recorders: Sequence[Recorder]
    ) -> Generator[BranchedOutput]:
        """Expand adaptive requests and image transforms, run them, and map the outputs back to the given requests."""
        expander = AdaptiveRequestExpander()
        expanded_jobs = split_jobs_by_image_transform(map(expander.expand_job, jobs))
        with closing(self._run_with_memory_retries(expanded_jobs, logits_callback, recorders)) as outputs:
            yield from filter(None, map(expander.resolve_output, outputs))

    def _run_with_memory_retries(
        self, jobs: Iterator[Job], logits_callback: LogitsCallback | None, recorders: Sequence[Recorder]
    ) -> Generator[BranchedOutput]:
        prefetcher = InputPrefetcher(self.prompt_processor, self.uses_prefetch, recorders)
        pending_jobs: dict[Request, Job] = {}  # by unfinished request
        limits = None

        def track_jobs(retried_jobs: list[Job]) -> Iterator[Job]:
            for job in chain(retried_jobs, jobs):
                prefetcher.first_token_states = self._get_first_token_states(job)
                pending_jobs.update(dict.fromkeys(job.requests, job))
                yield job

        while True:
            with closing(prefetcher.prefetch_inputs(track_jobs(_build_retry_jobs(pending_jobs)))) as images:
                if (first_image := next(images, None)) is None:
                    return
                limits = limits or self._compute_limits(first_image)
                context = replace(
                    self._create_context(), limits=limits, logits_callback=logits_callback, recorders=recorders
                )
                try:
                    with closing(self._run_images(context, chain([first_image], images))) as outputs:
                        for output, branch_point in outputs:
                            del pending_jobs[output.request]
                            yield output, branch_point
                    return
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
            if limits.requests == 1:
                raise UserError("Out of memory on a single question. Use a smaller dtype or image size, or more GPUs.")
            limits = limits.halve()
            logger.warning("Out of memory: going on with %d questions at a time.", limits.requests)
            gc.collect()
            torch.cuda.empty_cache()

    def _compute_limits(self, image: PreparedImage) -> BatchLimits:
        """Size the batches from the first request of `image`."""
        prepared, reply_tokens = image.requests[0], self.stop_criteria.budget
        if self.stop_criteria.is_thinking_prompt(prepared):
            # Few thoughts use their whole budget, and running out of memory only shrinks the batch.
            reply_tokens = max(reply_tokens, self.stop_criteria.thinking_budget // 4)
        limits = compute_batch_limits(self.model, len(prepared.prompt.ids) + reply_tokens, self.batch_size)
        if self._should_log_batch_size:
            self._should_log_batch_size = False
            logger.info("Batch size: up to %d questions at a time.", limits.requests)
        return limits

    def _run_images(self, context: EngineContext, images: Iterator[PreparedImage]) -> Generator[BranchedOutput]:
        """Run `images` in the engine's cache mode, and join the continuations of each `LogprobRequest`."""
        continuation_outputs: dict[Request, dict[int, RequestOutput]] = defaultdict(dict)
        generate_sequences = GENERATION_STRATEGIES[self.cache_mode]
        with _enable_eval_mode(self.model), closing(generate_sequences(context, images)) as sequences:
            while sequence := self._get_next_sequence(sequences):
                request, output = sequence.prepared.request, sequence.output
                assert output
                if not isinstance(request, LogprobRequest):
                    yield output, sequence.branch_point
                    continue
                continuation_outputs[request][sequence.prepared.continuation_index] = output
                if len(continuation_outputs[request]) == len(request.continuations):
                    parts = [part for _, part in sorted(continuation_outputs.pop(request).items())]
                    yield replace(parts[0], log_probs=[part.log_probs[0] for part in parts]), None

    def _get_next_sequence(self, sequences: FinishedSequences) -> SequenceState | None:
        # These modes are thread-wide or process-wide, so they must end before the caller's code runs.
        with torch.no_grad(), without_cudnn_attention(), enable_fast_kernels(self.model):
            return next(sequences, None)


def list_cache_modes(config: Any, max_cache_mode: CacheMode) -> list[CacheMode]:
    """Return the cache modes, fastest first, that both the family of `config` and `max_cache_mode` permit."""
    cache_modes = list(get_args(CacheMode))
    return cache_modes[max(map(cache_modes.index, [max_cache_mode, get_family(config).max_cache_mode])) :]


def _build_logprob_request(request: Request, branch_point: BranchPoint) -> LogprobRequest:
    return LogprobRequest(
        request.id,
        request.question,
        request.intervention,
        request.mask,
        (*request.reply_start, *branch_point.reply_start),
        branch_point.continuations,
        branch_point.not_followed_by,
    )


def _build_retry_jobs(pending_jobs: dict[Request, Job]) -> list[Job]:
    return [
        replace(job, requests=[request for request in job.requests if request in pending_jobs])
        for job in dict.fromkeys(pending_jobs.values())
    ]


@contextmanager
def _enable_eval_mode(model: Any) -> Iterator[None]:
    """Restore each module's `training` flag on exit, since the model may be the caller's."""
    training_flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training
