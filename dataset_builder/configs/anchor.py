"""`anchor`: the same image with different example numbers in the instruction."""

from collections.abc import Iterator
from itertools import repeat

from dataset_builder.conditions import BASELINE
from dataset_builder.examples import WHITE, Config, Example, ExamplePrompt, build_dot_scene
from dataset_builder.layouts import RADIUS, Layout, scatter_centres
from dataset_builder.questions import build_count_question
from dataset_builder.scene import PLAIN_TEXTURE, Background

_PROMPTS = [
    ExamplePrompt(BASELINE, BASELINE, "P1", build_count_question("circles")),
    *(
        ExamplePrompt("example", str(number), "P1", build_count_question("circles", number))
        for number in (3, 10, 27, 44)
    ),
]
# Empty images would all be one image, if their backgrounds did not differ.
_EMPTY_BACKGROUNDS = [
    WHITE,
    *(Background(color, PLAIN_TEXTURE) for color in ("light gray", "red", "yellow", "blue", "green")),
    *(Background("white and light gray", texture) for texture in ("linear gradient", "noise")),
]


def _generate_examples(layout: Layout) -> Iterator[Example]:
    background = WHITE if layout.count else _EMPTY_BACKGROUNDS[layout.index % len(_EMPTY_BACKGROUNDS)]
    yield Example(
        "circles",
        build_dot_scene(scatter_centres(layout.create_rng("anchor"), layout.count), repeat(RADIUS), background),
        _PROMPTS,
    )


CONFIG = Config(
    "the instruction's example number; empty images",
    _generate_examples,
    {0: len(_EMPTY_BACKGROUNDS)} | dict.fromkeys(range(1, 51), 1),
    "e0d417bca521472d",
)
