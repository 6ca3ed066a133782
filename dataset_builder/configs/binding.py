"""`binding`: targets among distractors that differ from them in one attribute, or only in the conjunction."""

from collections.abc import Iterator
from dataclasses import replace

from dataset_builder.conditions import BASELINE
from dataset_builder.examples import WHITE, Config, Example, create_single_prompt_example
from dataset_builder.layouts import RADIUS, Layout, scatter_centres
from dataset_builder.questions import build_count_question
from dataset_builder.scene import SOLID, Item, ObjectStyle, Scene

COLORS = ("red", "blue", "green")
SHAPES = ("circle", "square", "triangle")
DISTRACTOR_COUNTS = (4, 11, 25)


def _generate_examples(layout: Layout) -> Iterator[Example]:
    random = layout.create_rng("binding")
    color, shape = int(random() * 3), int(random() * 3)
    target = ObjectStyle(COLORS[color], SHAPES[shape], SOLID, RADIUS)
    other_color, other_shape = replace(target, color=COLORS[color - 1]), replace(target, shape=SHAPES[shape - 1])
    distractor_styles = {
        "distractor_color": [other_color],
        "distractor_shape": [other_shape],
        "distractor_texture": [replace(target, texture="diagonal stripes")],
        # Unequal proportions, so that counting by colour and counting by shape give different answers.
        "conjunction": [other_color, other_shape, other_color],
    }
    centres = scatter_centres(random, layout.count + max(DISTRACTOR_COUNTS))

    def create_example(factor: str, level: str, distractors: list[ObjectStyle]) -> Example:
        styles = [target] * layout.count + distractors
        items = tuple(Item(x, y, style) for (x, y), style in zip(centres, styles, strict=False))
        return create_single_prompt_example(
            factor,
            level,
            Scene(WHITE, items[: layout.count], items[layout.count :]),
            build_count_question(f"solid {target.color} {target.shape}s"),
            object_color=target.color,
            object_shape=target.shape,
            total_objects=len(styles),
            color_matches=sum(style.color == target.color for style in styles),
            shape_matches=sum(style.shape == target.shape for style in styles),
        )

    yield create_example(BASELINE, BASELINE, [])
    for factor, styles in distractor_styles.items():
        for distractor_count in DISTRACTOR_COUNTS:
            yield create_example(
                factor, f"{distractor_count} distractors", (styles * distractor_count)[:distractor_count]
            )


CONFIG = Config(
    "targets among distractors; absent targets",
    _generate_examples,
    {0: 8} | dict.fromkeys(range(1, 16), 2),
    "ec6322497770f374",
    columns={
        "total_objects": ("int32", "targets and distractors"),
        "color_matches": ("int32", "objects of the targets' colour"),
        "shape_matches": ("int32", "objects of the targets' shape"),
    },
)
