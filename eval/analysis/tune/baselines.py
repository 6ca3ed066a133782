"""What a method is compared with: a constant guess, and the plain model with its best prompt."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from dataset_builder.questions import replace_instruction
from eval.analysis.tune.comparison import CONSTANT_RUN, PROMPT_RUN, compute_selection_error
from eval.analysis.tune.context import TuningContext
from eval.analysis.tune.data import HeldOutImage, HeldOutQuestion, TuningExample, build_held_out_images
from eval.analysis.tune.report import METRIC_PREDICTION_COLUMNS, build_reply_record, generate_transfer_replies
from eval.data.prompts import fill_template, read_prompts, split_template
from eval.metrics.core import find_best_constant
from vlm_count.hashing import compute_digest

MAX_PROMPT_SELECTION_IMAGES = 32
MIN_COUNTS_FOR_CONSTANT = 8
PLAIN_NUMBER_TEMPLATE = "{question} Answer with one number."


def predict_constant(
    examples: Sequence[TuningExample], images: Sequence[HeldOutImage], labels: Mapping[str, str]
) -> pd.DataFrame:
    """Answer each question of `images` with the constant that has the lowest MRCE for its label on `examples`.

    That constant is a weak reference on the other metrics, so `METRIC_PREDICTION_COLUMNS` hold the best one for each.
    `labels` gives the label of each question. A label with fewer than `MIN_COUNTS_FOR_CONSTANT` counts in `examples`
    gets the best constants of all labels.
    """
    counts = defaultdict(list)
    for example in examples:
        for annotation in example.annotations:
            counts[annotation.label].append(annotation.count)
    constants = {
        label: _find_constants(np.array(values))
        for label, values in counts.items()
        if len(values) >= MIN_COUNTS_FOR_CONSTANT
    }
    default = _find_constants(np.concatenate(list(counts.values())))
    return pd.DataFrame(
        build_reply_record(image, question, CONSTANT_RUN, "", np.nan) | constants.get(labels[question.text], default)
        for image in images
        for question in image.questions
    )


def _find_constants(counts: np.ndarray) -> dict[str, object]:
    columns = {"mrce": "prediction", **METRIC_PREDICTION_COLUMNS}
    return {column: find_best_constant(counts, metric) or 0 for metric, column in columns.items()}


def list_prompt_templates(labels: Mapping[str, str]) -> list[str]:
    """List the alternatives to the questions of `labels`. The paraphrases need labels that are nouns, not questions."""
    has_nouns = all(label not in (question, replace_instruction(question, "")) for question, label in labels.items())
    return [PLAIN_NUMBER_TEMPLATE, *(read_prompts("paraphrases").values() if has_nouns else ())]


def select_prompt_examples(examples: Sequence[TuningExample]) -> list[TuningExample]:
    """Return the `examples` on which prompts are compared."""
    return sorted(examples, key=lambda example: compute_digest(example.id))[:MAX_PROMPT_SELECTION_IMAGES]


def select_best_prompt(context: TuningContext) -> str | None:
    """Return the template with the lowest error on the training set of `context`, or None for its own question."""
    labels = context.data.labels
    templates = {"": None} | {template: template for template in list_prompt_templates(labels)}
    images = [
        replace(
            image,
            questions=[
                replace(_reword_question(question, template, labels), set_name=name)
                for name, template in templates.items()
                for question in image.questions
            ],
        )
        for image in build_held_out_images(select_prompt_examples(context.data.examples))
    ]
    replies = generate_transfer_replies(context.engine, images, {PROMPT_RUN: None}, context.cache_directory)
    return templates[min(templates, key=lambda name: compute_selection_error(replies[replies["set"] == name]))]


def generate_prompt_replies(
    context: TuningContext, images: Sequence[HeldOutImage], template: str | None
) -> pd.DataFrame:
    """Return the replies of the plain model of `context` to the questions of `images`, reworded by `template`."""
    labels = context.data.labels
    reworded_images = [
        replace(image, questions=[_reword_question(question, template, labels) for question in image.questions])
        for image in images
    ]
    # One run name for every template, so that the plain model's replies are reused if its question is the best.
    return generate_transfer_replies(context.engine, reworded_images, {PROMPT_RUN: None}, context.cache_directory)


def _reword_question(question: HeldOutQuestion, template: str | None, labels: Mapping[str, str]) -> HeldOutQuestion:
    if template is None:
        return question
    values = {"label": labels[question.text], "question": replace_instruction(question.text, "")}
    return replace(question, text=fill_template(split_template(template), values))
