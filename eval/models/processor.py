"""Conversion of images and questions to model inputs, with the checkpoint's processor and chat template."""

import copy
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from PIL import Image

from eval.compat import get_template_variables
from eval.config import PromptSettings
from eval.models.architectures import (
    FAMILIES,
    REPLY,
    assign_prompt_slots,
    find_image_end,
    get_family,
    get_image_end_token_id,
)
from eval.models.chat import build_messages
from eval.models.geometry import ProcessedImageInfo
from eval.scoring.markup import is_markup
from vlm_count.errors import UserError, create_unknown_name_error, summarize_exception

SENTINEL_REPLY = "vlmcountsentinel"
MAX_CACHED_PROMPTS = 4096
SIZE_KEY_BY_PIXEL_LIMIT = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# Padding is mutable tokenizer state, which each call sets before it encodes.
_TOKENIZER_LOCK = threading.Lock()


def get_eos_ids(config: Any) -> set[int]:
    """Return `eos_token_id` of `config` (or of a tokenizer) as a set. It may be None, one id or a list."""
    eos = getattr(config, "eos_token_id", None)
    token_ids = eos if isinstance(eos, list | tuple) else [eos]
    return {token_id for token_id in token_ids if token_id is not None}


def find_turn_end_id(processor: Any) -> int | None:
    """Return the id of the added token that the chat template of `processor` writes after an assistant message.

    Fine-tuning teaches the model to emit this token, whichever `eos_token_id` is saved afterwards.

    Returns:
        None if there is no template, or if the template writes no such token.
    """
    if not processor.chat_template:
        return None
    reply = {"role": "assistant", "content": [{"type": "text", "text": SENTINEL_REPLY}]}
    try:
        rendered = processor.apply_chat_template([*build_messages(None, "How many?", None), reply], tokenize=False)
    except TemplateError, TypeError:  # the template rejects a text-only conversation or a list as content
        return None
    suffix = rendered.partition(SENTINEL_REPLY)[2].lstrip()
    token_ids = {token.content: token_id for token_id, token in processor.tokenizer.added_tokens_decoder.items()}
    token = max(filter(suffix.startswith, token_ids), key=len, default=None)
    return None if token is None or is_markup(token) else token_ids[token]


@dataclass(frozen=True)
class Prompt:
    """One tokenized prompt, with the slot of each token."""

    inputs: dict[str, torch.Tensor]  # the model inputs that have one entry per token
    ids: np.ndarray
    slots: np.ndarray
    image_end: int  # the position after the image's last token

    def with_reply_prefix(self, reply_start: Sequence[int], config: Any) -> Prompt:
        """Return this prompt followed by the token ids `reply_start`, for the model of `config`."""
        inputs = with_reply_start(self.inputs, [reply_start], config)
        slots = np.pad(self.slots, (0, len(reply_start)), constant_values=REPLY)
        return Prompt(inputs, inputs["input_ids"][0].numpy(), slots, self.image_end)


def with_reply_start(inputs: dict[str, Any], reply_starts: Sequence[Sequence[int]], config: Any) -> dict[str, Any]:
    """Return the batch `inputs` for the model of `config`, with `reply_starts` (equally long, one per row) appended."""
    ids, fill_values = inputs["input_ids"], {"attention_mask": 1, "token_type_ids": get_family(config).reply_token_type}
    extended = dict(inputs)
    for name, value in _select_token_inputs(inputs).items():
        shape = (len(value), len(reply_starts[0]), *value.shape[2:])
        extended[name] = torch.cat([value, value.new_full(shape, fill_values.get(name, 0))], dim=1)
    extended["input_ids"] = torch.cat([ids, ids.new_tensor(reply_starts)], dim=1)
    return extended


def _select_token_inputs(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    shape = inputs["input_ids"].shape
    return {
        name: value
        for name, value in inputs.items()
        if torch.is_tensor(value) and value.shape[:2] == shape and not value.is_floating_point()
    }


@dataclass(frozen=True)
class ProcessedInputs:
    """One preprocessed image, and the prompts of its questions."""

    prompts: dict[str, Prompt]  # by question
    vision: dict[str, Any]  # the inputs that describe the image
    image_info: ProcessedImageInfo


class _CachedImageProcessor:
    """A proxy that calls an image processor once and then reuses its output. The caller holds `_TOKENIZER_LOCK`."""

    def __init__(self, image_processor: Any) -> None:
        self.image_processor, self.output = image_processor, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.image_processor, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.output is None:
            _TOKENIZER_LOCK.release()  # image processing is slow, so let other threads tokenize
            try:
                self.output = self.image_processor(*args, **kwargs)
            finally:
                _TOKENIZER_LOCK.acquire()
        return copy.copy(self.output)  # processors remove entries


class PromptProcessor:
    """Builds model inputs with a transformers `processor`, for the model of `config`, under `settings`."""

    def __init__(self, processor: Any, config: Any, settings: PromptSettings) -> None:
        self.processor, self.config, self.settings = processor, config, settings
        self.raw_prompt_template = (
            None if processor.chat_template else get_family(config).raw_prompt_template or "{image}{question}"
        )
        self._prompt_cache: dict[tuple[bytes, str], Prompt] = {}

    @cached_property
    def turn_end_id(self) -> int | None:
        """The id of the token with which the chat template ends an assistant message, if any."""
        return find_turn_end_id(self.processor)

    @cached_property
    def processor_args(self) -> dict[str, Any]:
        """`settings.processor_args`, with the deprecated `min_pixels` and `max_pixels` translated to `size`."""
        args = dict(self.settings.processor_args)
        limits = [name for name in SIZE_KEY_BY_PIXEL_LIMIT if name in args and name in self.list_image_options()]
        saved_size = dict(getattr(self.processor.image_processor, "size", None) or {}) if limits else {}
        if not all(saved_size.get(key) for key in SIZE_KEY_BY_PIXEL_LIMIT.values()):
            return args
        size = saved_size | dict(args.get("size") or {})
        for name in limits:
            if (pixel_count := args.pop(name)) is None:
                continue
            if not isinstance(pixel_count, int | float) or pixel_count < 1:
                raise UserError(f"The processor argument {name} must be a positive number, got {pixel_count!r}.")
            size[SIZE_KEY_BY_PIXEL_LIMIT[name]] = pixel_count
        return args | {"size": size}

    def validate_settings(self) -> None:
        """Raise `UserError` for settings that the processor would ignore or fail on."""
        if self.raw_prompt_template is None:
            templates = self.processor.chat_template
            variables = get_template_variables(templates["default"] if isinstance(templates, dict) else templates)
            _check_names("chat template argument", self.settings.template_args, sorted(variables))
        elif self.config.model_type in FAMILIES and not get_family(self.config).raw_prompt_template:
            raise UserError("The processor has no chat template. Pass --processor with one that has a template.")
        elif self.settings.template_args or self.settings.system_prompt is not None:
            raise UserError("This processor has no chat template, so it takes no system prompt or template argument.")
        if accepted := self.list_image_options():
            _check_names("processor argument", self.settings.processor_args, accepted)
        try:
            self.process_image(Image.new("RGB", (224, 224), "white"), ["How many?"])
        except Exception as error:
            raise UserError(f"The processor fails with these settings: {summarize_exception(error)}") from error

    def build_batch(self, images: list[Image.Image], questions: list[str], processor: Any = None) -> dict[str, Any]:
        """Return left-padded inputs for pairs of `images` and `questions`. `processor` replaces `self.processor`."""
        with _TOKENIZER_LOCK:
            inputs = self._call_processor(images, questions, processor or self.processor)
        return {name: value for name, value in inputs.items() if name != "labels"}

    def _call_processor(self, images: list[Image.Image], questions: list[str], processor: Any) -> Any:
        options = self.processor_args | ({"padding": True, "padding_side": "left"} if len(images) > 1 else {})
        if self.raw_prompt_template:
            texts = [
                self.raw_prompt_template.format(image=getattr(processor, "image_token", ""), question=question)
                for question in questions
            ]
            return processor(images=images, text=texts, return_tensors="pt", **options)
        conversations = [
            build_messages({"type": "image", "image": image}, question, self.settings.system_prompt)
            for image, question in zip(images, questions, strict=True)
        ]
        return self._apply_chat_template(conversations, options, processor)

    def _apply_chat_template(self, conversations: list[Any], options: dict[str, Any], processor: Any) -> Any:
        return processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
            **self.settings.template_args,
        )

    def build_text_only_prompt(self, question: str) -> Prompt:
        """Return the prompt for `question` with no image."""
        if self.raw_prompt_template:
            inputs = self.processor.tokenizer(
                self.raw_prompt_template.format(image="", question=question), return_tensors="pt"
            )
        else:
            inputs = self._apply_chat_template(
                [build_messages(None, question, self.settings.system_prompt)], {}, self.processor
            )
        return self._build_prompt(dict(inputs), question)

    def process_image(self, image: Image.Image, questions: list[str]) -> ProcessedInputs:
        """Preprocess `image` once, and build a prompt for each of `questions`."""
        processor = copy.copy(self.processor)
        processor.image_processor = cached_image_processor = _CachedImageProcessor(self.processor.image_processor)
        inputs = self.build_batch([image], questions[:1], processor)
        first_prompt = self._build_prompt(inputs, questions[0])
        prompts = {questions[0]: first_prompt}
        if len(self._prompt_cache) > MAX_CACHED_PROMPTS:
            self._prompt_cache = {}
        for question in questions[1:]:
            # Two images that give one question the same tokens do so for every question.
            key = (first_prompt.ids.tobytes() + str(image.size).encode(), question)
            prompt = self._prompt_cache.get(key) or self._build_prompt(
                self.build_batch([image], [question], processor), question
            )
            prompts[question] = self._prompt_cache[key] = prompt
        vision = {name: value for name, value in inputs.items() if name not in first_prompt.inputs}
        image_tokens = int((first_prompt.ids == getattr(self.config, "image_token_id", None)).sum())
        return ProcessedInputs(
            prompts,
            vision,
            ProcessedImageInfo(
                *image.size, image_tokens, cached_image_processor.output or {}, self.get_image_setting, self.config
            ),
        )

    def list_image_options(self) -> list[str]:
        """Return the names of the image processor's options, or an empty list if it declares none."""
        return sorted(getattr(getattr(self.processor.image_processor, "valid_kwargs", None), "__annotations__", ()))

    def get_image_setting(self, name: str) -> Any:
        """Return the image processor option `name`, from `processor_args` or else from its saved value."""
        return self.processor_args.get(name, getattr(self.processor.image_processor, name, None))

    def _build_prompt(self, inputs: dict[str, Any], question: str) -> Prompt:
        ids = inputs["input_ids"][0].numpy()
        image_token_id = getattr(self.config, "image_token_id", None)
        span = find_question_span(self.processor.tokenizer, ids, question, image_token_id)
        slots = assign_prompt_slots(ids, image_token_id, span, get_image_end_token_id(self.config))
        return Prompt(_select_token_inputs(inputs), ids, slots, find_image_end(slots))


def find_question_span(tokenizer: Any, ids: np.ndarray, question: str, image_token_id: int | None) -> slice:
    """Return the shortest span of `ids` that contains `question`, or an empty slice if there is none.

    The span is decoded with `tokenizer`. Whitespace and tokens with `image_token_id` are ignored.
    """
    text_positions = np.flatnonzero(ids != image_token_id)
    expected = "".join(question.split())

    def contains_question(start: int, end: int) -> bool:
        return expected in "".join(tokenizer.decode(ids[text_positions[start:end]].tolist()).split())

    if not expected or not contains_question(0, len(text_positions)):
        return slice(0)
    start = (
        bisect_left(
            range(len(text_positions)), True, key=lambda start: not contains_question(start, len(text_positions))
        )
        - 1
    )
    end = bisect_left(range(len(text_positions) + 1), True, key=lambda end: contains_question(start, end))
    return slice(text_positions[start], text_positions[end - 1] + 1)


def _check_names(kind: str, arguments: Mapping[str, Any], accepted: list[str]) -> None:
    for name in arguments:
        if name not in accepted:
            raise create_unknown_name_error(kind, name, accepted)
