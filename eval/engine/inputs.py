"""Preprocessing of jobs, chunking of images into batches, and prefetching in bounded memory."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from eval.data.images import decode_image, decode_mask
from eval.data.source import StoredImage
from eval.engine.types import Job, LogprobRequest, Request
from eval.hooks.points import HookConfig
from eval.hooks.recorders import Recorder
from eval.hooks.tokens import Tokens
from eval.interventions.intervention import Intervention, build_hook_config
from eval.models.architectures import QUESTION, DecoderSpec, compute_token_views
from eval.models.geometry import ProcessedImageInfo
from eval.models.processor import Prompt, PromptProcessor
from vlm_count.errors import UserError
from vlm_count.threads import MemoryLimiter, count_usable_cores, map_with_prefetch

logger = logging.getLogger(__name__)

MAX_PREFETCH_THREADS = 4
MAX_PREFETCH_IMAGES, MAX_PREFETCH_BYTES = 48, 1 << 30
IMAGE_TOKEN_WARNING_THRESHOLD = 4096
SUGGESTED_MAX_PIXELS = 1280 * 28 * 28


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """One sequence to run. A `LogprobRequest` has one for each continuation."""

    request: Request
    prompt: Prompt
    hook_config: HookConfig  # one object for all of an image's requests with the same intervention and mask
    continuation_index: int = 0

    @property
    def question(self) -> str:
        """The question in the prompt, which an intervention may have rewritten."""
        return _get_prompt_question(self.request)


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """A job after preprocessing."""

    image: Image.Image
    vision: dict[str, Any]  # the model inputs that describe the image
    requests: list[PreparedRequest]
    image_info: ProcessedImageInfo

    @property
    def vision_size(self) -> int:
        """The number of elements in the vision inputs."""
        return sum(value.numel() for value in self.vision.values() if torch.is_tensor(value))

    @property
    def byte_count(self) -> int:
        """The memory of the decoded image and its vision inputs."""
        image_bytes = 4 * self.image.width * self.image.height  # Pillow pads RGB to four bytes
        return image_bytes + sum(value.nbytes for value in self.vision.values() if torch.is_tensor(value))

    @property
    def vision_shapes(self) -> object:
        """Equal for images whose inputs can be concatenated."""
        return [(name, value.shape if torch.is_tensor(value) else self) for name, value in self.vision.items()]


def prepare_job(
    job: Job,
    prompt_processor: PromptProcessor,
    recorders: Sequence[Recorder] = (),
    first_token_states: Tensor | None = None,
) -> PreparedImage:
    """Preprocess a job's image, and build each request's prompt and hook config. This needs no weights.

    Args:
        job: A job whose requests all have the same image transform, or none.
        prompt_processor: Builds the model's inputs.
        recorders: The recorders that will run, which may need the question's tokens or the mask.
        first_token_states: The input of each layer for the prompt's first token, if an intervention reads it.
    """
    [transform] = {get_image_transform(request) for request in job.requests}
    image = transform(decode_image(job.image)) if transform else decode_image(job.image)
    processed = prompt_processor.process_image(image, list(dict.fromkeys(map(_get_prompt_question, job.requests))))

    @cache
    def get_tokens(mask: StoredImage) -> Tokens:
        mask_pixels = None if mask is None else decode_mask(mask)
        views = partial(compute_token_views, processed.image_info)
        return Tokens(
            processed.image_info.token_count, job.seed, mask_pixels, views, first_token_states=first_token_states
        )

    @cache
    def get_hook_config(intervention: Intervention | None, mask: StoredImage) -> HookConfig:
        if not intervention:
            return HookConfig(get_tokens(mask))
        return build_hook_config(intervention, DecoderSpec.from_config(prompt_processor.config), get_tokens(mask))

    prepared_requests = []
    for request in job.requests:
        prompt, intervention = processed.prompts[_get_prompt_question(request)], request.intervention
        if (recorders or (intervention and intervention.may_read_question)) and QUESTION not in prompt.slots:
            raise UserError(f"The tokens of the question {request.id} cannot be found in its prompt.")
        if request.reply_start:
            prompt = prompt.with_reply_prefix(request.reply_start, prompt_processor.config)
        if intervention:
            intervention.check_prompt(prompt)
        uses_mask = (intervention and intervention.uses_mask) or any(recorder.uses_mask for recorder in recorders)
        hook_config = get_hook_config(intervention, request.mask if uses_mask else None)
        sequence_count = len(request.continuations) if isinstance(request, LogprobRequest) else 1
        if not sequence_count:
            raise UserError(f"The request {request.id} has no continuation to score.")
        prepared_requests += [PreparedRequest(request, prompt, hook_config, index) for index in range(sequence_count)]
    return PreparedImage(image, processed.vision, prepared_requests, processed.image_info)


def get_image_transform(request: Request) -> Callable[[Image.Image], Image.Image] | None:
    """Return the function with which the intervention of `request` changes the image, if it has one."""
    return request.intervention.image_transform if request.intervention else None


def _get_prompt_question(request: Request) -> str:
    return request.intervention.transform_question(request.question) if request.intervention else request.question


def chunk_images(
    images: Iterable[PreparedImage],
    get_batch_key: Callable[[PreparedImage], object],
    is_within_limits: Callable[[list[PreparedImage]], bool],
) -> Iterator[list[PreparedImage]]:
    """Group consecutive `images` with equal `get_batch_key` into the longest chunks that `is_within_limits` accepts."""
    for _, group in groupby(images, get_batch_key):
        chunk: list[PreparedImage] = []
        for image in group:
            if chunk and not is_within_limits([*chunk, image]):
                yield chunk
                chunk = []
            chunk.append(image)
        yield chunk


class InputPrefetcher:
    """Calls `prepare_job` with `prompt_processor` and `recorders`, ahead of the model if `uses_threads`."""

    def __init__(
        self, prompt_processor: PromptProcessor, uses_threads: bool, recorders: Sequence[Recorder] = ()
    ) -> None:
        self.prompt_processor, self.uses_threads, self.recorders = prompt_processor, uses_threads, recorders
        self.first_token_states: Tensor | None = None  # set before a job that needs them is submitted
        has_size_argument = {"max_pixels", "size"} & prompt_processor.settings.processor_args.keys()
        self._should_warn_about_size = "max_pixels" in prompt_processor.list_image_options() and not has_size_argument

    def prefetch_inputs(self, jobs: Iterable[Job]) -> Generator[PreparedImage]:
        """Yield the prepared `jobs` in order, and warn about the first image with too many tokens."""
        with closing(self._prepare_jobs(jobs)) as images:
            for image in images:
                if self._should_warn_about_size and image.image_info.token_count > IMAGE_TOKEN_WARNING_THRESHOLD:
                    self._should_warn_about_size = False
                    logger.warning(_format_size_warning(image))
                yield image

    def _prepare_jobs(self, jobs: Iterable[Job]) -> Generator[PreparedImage]:
        if not self.uses_threads:
            return (self._prepare_job(job) for job in jobs)
        limiter = MemoryLimiter[PreparedImage](MAX_PREFETCH_BYTES, lambda image: image.byte_count)
        thread_count = min(MAX_PREFETCH_THREADS, count_usable_cores())
        return map_with_prefetch(self._prepare_job, jobs, thread_count, MAX_PREFETCH_IMAGES, limiter)

    def _prepare_job(self, job: Job) -> PreparedImage:
        return prepare_job(job, self.prompt_processor, self.recorders, self.first_token_states)


def _format_size_warning(image: PreparedImage) -> str:
    return (
        f"An image of {image.image.width}×{image.image.height} pixels becomes {image.image_info.token_count:,} tokens, "
        f"which is slow and takes much memory. --processor-arg max_pixels={SUGGESTED_MAX_PIXELS} shrinks such images, "
        "and so can change the replies."
    )
