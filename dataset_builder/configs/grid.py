"""`main`: the paper's grid."""

from collections.abc import Iterator

from dataset_builder.conditions import CONDITIONS
from dataset_builder.examples import Config, Example, ExamplePrompt, format_example_name
from dataset_builder.layouts import Layout, scatter_centres
from dataset_builder.questions import build_prompt_levels

_PROMPTS = {
    condition: [
        ExamplePrompt(condition.factor, condition.level, *level_and_question)
        for level_and_question in build_prompt_levels(condition).items()
    ]
    for condition in CONDITIONS
}


def _generate_examples(layout: Layout) -> Iterator[Example]:
    centres = scatter_centres(layout.create_rng(), layout.count)
    for condition, prompts in _PROMPTS.items():
        name = format_example_name(condition.factor, condition.level)
        yield Example(name, condition.build_scene(centres), prompts, {"object_color": condition.object_color})


CONFIG = Config(
    "one property at a time, five prompts each", _generate_examples, dict.fromkeys(range(1, 51), 1), "a3830ab49b109d51"
)
