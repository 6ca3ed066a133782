"""The training examples, the held-out images, and the names of their sets."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from dataset_builder.conditions import CONDITIONS, Condition
from dataset_builder.defaults import DEFAULT_SEED, TRAIN
from dataset_builder.drawing import draw_image
from dataset_builder.layouts import Layout, scatter_centres
from dataset_builder.questions import (
    INSTRUCTION_WITHOUT_EXAMPLE,
    build_prompt_levels,
    replace_instruction,
)
from dataset_builder.scene import Scene
from vlm_count.errors import UserError
from vlm_count.hashing import compute_digest
from vlm_count.pixels import encode_png

DEFAULT_IMAGE_COUNT = 512
# Small counts occur twice, because a relative error gives them the largest weight.
TRAINED_COUNTS = [*range(1, 51), *range(1, 15)]
HELD_OUT_LEVELS = {
    "object_color": "red",
    "object_shape": "hexagon",
    "object_texture": "dots",
    "background_color": "green",
    "background_texture": "diagonal stripes",
}
HELD_OUT_CONDITIONS = [
    condition for condition in CONDITIONS if HELD_OUT_LEVELS.get(condition.factor) == condition.level
]
TRAINED_CONDITIONS = [condition for condition in CONDITIONS if condition not in HELD_OUT_CONDITIONS]
TRAINED_PROMPT_LEVELS = ("P1", "P2", "P3", "P4")
PROMPT_LEVELS = (*TRAINED_PROMPT_LEVELS, "P5")
WITHOUT_EXAMPLE_FRACTION, VALIDATION_FRACTION = 1 / 4, 1 / 8
MIN_LAYOUT_COUNT = 8

# The names of the held-out sets, which are values of the column `set`.
NEW_LAYOUTS = "new layouts"
NEW_CONDITIONS = "held-out conditions"
NEW_PROMPTS = "held-out prompts"
NEW_COUNTS = "held-out counts"
ALL_COUNTS = "counts 1 to 50"
HIGHER_COUNTS = "counts 51 to 75"
BINDING = "binding"
NOT_NUMBER = "not about number"
CUSTOM_TEST = "your test split"
CUSTOM_HOLDOUT = "your held-out images"
BUILT_IN_SUFFIX = " (drawn shapes)"  # appended to a built-in set's name if the training images are of another kind

ImageLoader = Callable[[], bytes | Path]  # a `partial` of a module-level function, so that it has a cache key


@dataclass(frozen=True)
class LabelCount:
    """The true count of one label in one image, with the [x, y] pixel of each object if it is known."""

    label: str
    count: int
    points: list[list[float]] | None = None


@dataclass(frozen=True, eq=False)
class TuningExample:
    """One image with its questions."""

    id: str
    layout_id: str
    image: ImageLoader
    counts: dict[str, int]  # the true count by question, for a bounded number of questions
    condition: Condition | None = None  # None unless the image is of the `main` grid
    annotations: tuple[LabelCount, ...] = ()  # of all labels of the image
    set_name: str = ""  # the name of its held-out set


@dataclass(frozen=True)
class TuningData:
    """The examples that a tuning trains on, and those of the same dataset that it is tested on."""

    examples: list[TuningExample]
    description: str
    test_examples: list[TuningExample] = field(default_factory=list)
    dataset_name: str | None = None
    perceptual_hashes: list[str] = field(default_factory=list)  # those that identify a training photograph
    labels: dict[str, str] = field(default_factory=dict)  # by question, for both kinds of example
    linked_groups: dict[str, str] = field(default_factory=dict)  # one id for the groups that share a near duplicate
    is_synthetic: bool = False


def create_image_loader(scene: Scene) -> ImageLoader:
    """Return a function that renders `scene` as a PNG file."""
    return partial(_render_png, scene)


def _render_png(scene: Scene) -> bytes:
    return encode_png(draw_image(scene))


def create_grid_image_loader(layout: Layout, condition: Condition) -> ImageLoader:
    """Return a function that renders `layout` of the grid under `condition`."""
    return create_image_loader(condition.build_scene(scatter_centres(layout.create_rng(), layout.count)))


def build_grid_examples(
    image_count: int, instruction: str | None, split: str = TRAIN, prompt_levels: Sequence[str] = TRAINED_PROMPT_LEVELS
) -> list[TuningExample]:
    """Build `image_count` examples of the `split` of `main`, each with a distinct layout and one question.

    The question is at one of `prompt_levels`. `instruction` replaces its answer instruction, unless it is None.
    """
    # With one seed, each test image would repeat the count, the condition and the question of a training image.
    rng, examples = random.Random(DEFAULT_SEED if split == TRAIN else split), []
    counts = cycle(sorted(TRAINED_COUNTS, key=lambda _: rng.random()))
    conditions = cycle(sorted(TRAINED_CONDITIONS, key=lambda _: rng.random()))
    for index, (count, condition) in enumerate(islice(zip(counts, conditions, strict=False), image_count)):
        layout = Layout(DEFAULT_SEED, count, index, split)
        question = build_prompt_levels(condition)[min(prompt_levels, key=lambda _: rng.random())]
        annotation = LabelCount(replace_instruction(question, ""), count)
        if rng.random() < WITHOUT_EXAMPLE_FRACTION:
            question = replace_instruction(question, INSTRUCTION_WITHOUT_EXAMPLE)
        if instruction is not None:
            question = replace_instruction(question, instruction)
        image = create_grid_image_loader(layout, condition)
        examples.append(
            TuningExample(layout.id, layout.id, image, {question: count}, condition, (annotation,), NEW_LAYOUTS)
        )
    return examples


def check_layout_count(examples: Sequence[TuningExample]) -> None:
    """Raise `UserError` if `examples` have fewer than `MIN_LAYOUT_COUNT` layouts."""
    if (layout_count := len({example.layout_id for example in examples})) < MIN_LAYOUT_COUNT:
        raise UserError(
            f"Tuning needs at least {MIN_LAYOUT_COUNT} different layouts, got {layout_count}. "
            "Give more images, or raise --limit."
        )


def split_for_validation(examples: Sequence[TuningExample]) -> tuple[list[TuningExample], list[TuningExample]]:
    """Split `examples` into training and validation examples. The images of one layout stay together."""
    layout_ids = sorted({example.layout_id for example in examples}, key=compute_digest)
    validation_ids = set(layout_ids[: round(VALIDATION_FRACTION * len(layout_ids))])
    return (
        [example for example in examples if example.layout_id not in validation_ids],
        [example for example in examples if example.layout_id in validation_ids],
    )


@dataclass(frozen=True, eq=False)
class HeldOutQuestion:
    """One question of a held-out set."""

    set_name: str
    text: str
    truth: int | str  # a count, or the word that a correct reply contains
    total_objects: int | None = None  # including the distractors


@dataclass(frozen=True, eq=False)
class HeldOutImage:
    """One test image with its questions, which may belong to several sets."""

    id: str
    layout_id: str
    image: ImageLoader
    questions: list[HeldOutQuestion]


def build_held_out_images(examples: Sequence[TuningExample]) -> list[HeldOutImage]:
    """Convert `examples` to images on which a fit is scored."""
    return [
        HeldOutImage(
            f"own-{example.id}",
            example.layout_id,
            example.image,
            [HeldOutQuestion(example.set_name, question, count) for question, count in example.counts.items()],
        )
        for example in examples
    ]
