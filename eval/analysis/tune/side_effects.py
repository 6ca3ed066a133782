"""The built-in test sets for side effects, which are derived from what the training examples cover."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Self

from dataset_builder.conditions import BASELINE, CONDITIONS, MULTICOLOR, Condition
from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import DEFAULT_SEED
from dataset_builder.layouts import GAP, RADIUS, Layout, scatter_centres
from dataset_builder.questions import (
    FIRST_PROMPT_LEVEL,
    build_prompt_levels,
    replace_instruction,
)
from dataset_builder.scene import SOLID
from eval.analysis.tune.data import (
    ALL_COUNTS,
    BINDING,
    BUILT_IN_SUFFIX,
    HELD_OUT_CONDITIONS,
    HIGHER_COUNTS,
    NEW_CONDITIONS,
    NEW_COUNTS,
    NEW_LAYOUTS,
    NEW_PROMPTS,
    NOT_NUMBER,
    PROMPT_LEVELS,
    TRAINED_CONDITIONS,
    TRAINED_PROMPT_LEVELS,
    HeldOutImage,
    HeldOutQuestion,
    TuningExample,
    create_grid_image_loader,
    create_image_loader,
)
from eval.data.images import decode_image
from vlm_count.pixels import compute_pixel_digest

GRID_COUNTS, HIGHER_COUNT_RANGE = range(1, 51), range(51, 76)
IMAGES_PER_SET, MIN_HELD_OUT_COUNTS, MAX_HELD_OUT_COUNTS = 25, 5, 12
PARAPHRASE = "How many things do you see here? Reply with a number."
CONDITION_STRIDE = 11  # coprime with the number of conditions, so it visits all factors


@dataclass(frozen=True)
class Coverage:
    """The part of the `main` grid that was trained on. The defaults are those of a full default tuning."""

    conditions: Sequence[Condition] = tuple(TRAINED_CONDITIONS)  # empty if no training image is of the grid
    prompt_levels: Sequence[str] = TRAINED_PROMPT_LEVELS
    counts: Sequence[int] = GRID_COUNTS  # ascending
    questions: frozenset[str] = frozenset()
    instruction: str | None = None

    @classmethod
    def from_examples(cls, examples: Sequence[TuningExample], instruction: str | None) -> Self:
        """Collect the conditions, prompt levels and counts of `examples`, which were trained with `instruction`."""
        pairs = {(example.condition, question) for example in examples for question in example.counts}
        conditions = {condition for condition, _ in pairs}
        prompt_levels = {
            level
            for condition, question in pairs
            if condition
            for level, text in build_prompt_levels(condition).items()
            if question.startswith(replace_instruction(text, ""))
        }
        return cls(
            conditions=[condition for condition in CONDITIONS if condition in conditions],
            prompt_levels=sorted(prompt_levels),
            counts=sorted({count for example in examples for count in example.counts.values()}),
            questions=frozenset(question for _, question in pairs),
            instruction=instruction,
        )

    @property
    def is_grid(self) -> bool:
        """Whether any part of the grid was trained on."""
        return bool(self.conditions and self.prompt_levels and set(self.counts) & set(GRID_COUNTS))

    def apply_instruction(self, question: str) -> str:
        """Return `question` with the answer instruction that training used."""
        return question if self.instruction is None else replace_instruction(question, self.instruction)

    def get_question(self, condition: Condition, prompt_level: str) -> str:
        """Return the question of `condition` at `prompt_level`, with the answer instruction that training used."""
        return self.apply_instruction(build_prompt_levels(condition)[prompt_level])

    def get_trained_question(self, condition: Condition, index: int) -> str:
        """Return the question of `condition` at the trained prompt level `index`, which wraps around."""
        return self.get_question(condition, self.prompt_levels[index % len(self.prompt_levels)])

    def get_trained_condition(self, index: int) -> Condition:
        """Return the trained condition for the test image `index`. Consecutive indices get different factors."""
        stride = 1 if len(self.conditions) % CONDITION_STRIDE == 0 else CONDITION_STRIDE
        return self.conditions[index * stride % len(self.conditions)]

    def find_untrained_question(self, condition: Condition) -> str | None:
        """Return the question of `condition` at the last untrained prompt level whose text was never trained."""
        for level in reversed(PROMPT_LEVELS):
            text = replace_instruction(build_prompt_levels(condition)[level], "")
            if level not in self.prompt_levels and not any(question.startswith(text) for question in self.questions):
                return self.get_question(condition, level)
        return None


def exclude_trained_images(
    test_images: Sequence[HeldOutImage], examples: Sequence[TuningExample]
) -> list[HeldOutImage]:
    """Drop the `test_images` that are among `examples`, as when a custom dataset is an export of the test split."""
    layout_ids, digests = {example.layout_id for example in examples}, {example.id for example in examples}
    return [
        test_image
        for test_image in test_images
        if test_image.layout_id not in layout_ids
        and compute_pixel_digest(decode_image(test_image.image())) not in digests
    ]


def build_transfer_images(coverage: Coverage | None = None) -> list[HeldOutImage]:
    """Return the built-in test images. Each set differs from `coverage` only in the way that its name says."""
    coverage = coverage or Coverage()
    if not coverage.is_grid:
        default = Coverage(instruction=coverage.instruction)
        images = [*_iter_all_counts(default), *_iter_higher_counts(default), *_iter_binding_images(default)]
        return list(map(_add_built_in_suffix, images))
    return [
        *_iter_trained_conditions(coverage),
        *_iter_held_out_conditions(coverage),
        *_iter_held_out_counts(coverage),
        *(_iter_higher_counts(coverage) if coverage.counts[-1] < HIGHER_COUNT_RANGE.start else ()),
        *_iter_binding_images(coverage),
    ]


def get_base_name(set_name: str) -> str:
    """Return `set_name` without `BUILT_IN_SUFFIX`."""
    return set_name.removesuffix(BUILT_IN_SUFFIX)


def _add_built_in_suffix(image: HeldOutImage) -> HeldOutImage:
    questions = [replace(question, set_name=question.set_name + BUILT_IN_SUFFIX) for question in image.questions]
    return replace(image, questions=questions)


def _build_grid_image(layout: Layout, condition: Condition, texts: dict[str, str]) -> HeldOutImage:
    """Return a grid image with the counting questions `texts`, by set name, and a question about an attribute."""
    questions = [HeldOutQuestion(set_name, text, layout.count) for set_name, text in texts.items()]
    image = create_grid_image_loader(layout, condition)
    return HeldOutImage(f"main-{layout.id}", layout.id, image, [*questions, *_build_attribute_questions(condition)])


def _build_attribute_questions(condition: Condition) -> list[HeldOutQuestion]:
    if condition.factor == "object_shape":
        question = "What shape are the objects? Answer with one word."
        return [HeldOutQuestion(NOT_NUMBER, question, condition.object_shape)]
    if condition.factor == "background_color":
        question, color = "What color is the background? Answer with one word.", condition.background_color
    elif condition.object_texture == SOLID and condition.object_color != MULTICOLOR:
        question, color = "What color are the objects? Answer with one word.", condition.object_color
    else:
        return []
    return [HeldOutQuestion(NOT_NUMBER, question, color.split()[-1])]


def _select_layouts(coverage: Coverage) -> list[Layout]:
    """Return distinct test layouts, spread evenly over the trained counts. Two sets take them alternately."""
    counts = [count for count in GRID_COUNTS if count in coverage.counts]
    layouts_per_count, layouts = Counter[int](), []
    for index in range(2 * IMAGES_PER_SET):
        count = counts[index * len(counts) // (2 * IMAGES_PER_SET)]
        layouts.append(Layout(DEFAULT_SEED, count, layouts_per_count[count]))
        layouts_per_count[count] += 1
    return layouts


def _iter_all_counts(coverage: Coverage) -> Iterator[HeldOutImage]:
    for index, layout in enumerate(_select_layouts(coverage)[::2]):
        condition = coverage.get_trained_condition(index)
        yield _build_grid_image(layout, condition, {ALL_COUNTS: coverage.get_trained_question(condition, index)})


def _iter_trained_conditions(coverage: Coverage) -> Iterator[HeldOutImage]:
    for index, layout in enumerate(_select_layouts(coverage)[::2]):
        condition = coverage.get_trained_condition(index)
        trained = coverage.get_trained_question(condition, index)
        untrained = (None if index % 2 else coverage.find_untrained_question(condition)) or PARAPHRASE
        yield _build_grid_image(layout, condition, {NEW_LAYOUTS: trained, NEW_PROMPTS: untrained})


def _iter_held_out_conditions(coverage: Coverage) -> Iterator[HeldOutImage]:
    untrained = [condition for condition in CONDITIONS if condition not in coverage.conditions]
    conditions = [condition for condition in HELD_OUT_CONDITIONS if condition in untrained] or untrained
    for index, (layout, condition) in enumerate(zip(_select_layouts(coverage)[1::2], cycle(conditions))):
        yield _build_grid_image(layout, condition, {NEW_CONDITIONS: coverage.get_trained_question(condition, index)})


def _iter_held_out_counts(coverage: Coverage) -> Iterator[HeldOutImage]:
    counts = [count for count in GRID_COUNTS if count not in coverage.counts]
    if len(counts) < MIN_HELD_OUT_COUNTS:
        return
    for index, count in enumerate(counts[:: math.ceil(len(counts) / MAX_HELD_OUT_COUNTS)]):
        layout, condition = Layout(DEFAULT_SEED, count, 0), coverage.get_trained_condition(index)
        yield _build_grid_image(layout, condition, {NEW_COUNTS: coverage.get_trained_question(condition, index)})


def _iter_higher_counts(coverage: Coverage) -> Iterator[HeldOutImage]:
    [baseline] = (condition for condition in CONDITIONS if condition.factor == BASELINE)
    for count in HIGHER_COUNT_RANGE[2::2]:
        layout = Layout(DEFAULT_SEED, count, 0)
        # Circles can be packed closer than stars, for which the grid's default spacing allows.
        centres = scatter_centres(layout.create_rng(), count, 2 * RADIUS + GAP, RADIUS + GAP)
        question = HeldOutQuestion(HIGHER_COUNTS, coverage.get_question(baseline, FIRST_PROMPT_LEVEL), count)
        image = create_image_loader(baseline.build_scene(centres))
        yield HeldOutImage(f"higher-{layout.id}", layout.id, image, [question])


def _iter_binding_images(coverage: Coverage) -> Iterator[HeldOutImage]:
    for count in range(1, 16):
        layout = Layout(DEFAULT_SEED, count, 0)
        examples = [example for example in CONFIGS[BINDING].draw(layout) if example.scene.distractors]
        example = examples[count * CONDITION_STRIDE % len(examples)]
        text = coverage.apply_instruction(example.prompts[0].question)
        question = HeldOutQuestion(BINDING, text, count, count + len(example.scene.distractors))
        yield HeldOutImage(f"binding-{layout.id}", layout.id, create_image_loader(example.scene), [question])
