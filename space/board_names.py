"""The menu group, name and description of a board, derived from the rows that any of its runs evaluated."""

from functools import cache
from textwrap import shorten
from typing import Any

from dataset_builder.conditions import BASELINE, CONDITIONS
from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import DEFAULT_SEED, MAIN, SPLIT
from eval.data.prompts import BUILT_IN_PROMPT_SETS, read_prompts
from eval.metrics.core import SCORER_VERSION
from eval.runs.schema import RowSelection, Run
from eval.scoring.replies import find_example_number
from space.labels import Term, format_identifier

ANCHOR_CONFIG = "anchor"  # has a prompt with an example number and one without for every image
BASELINE_FILTER = f"factor={BASELINE}"
BOARD_GROUPS = GRID_GROUP, DATASET_GROUP, IMAGE_GROUP, PROMPT_GROUP = (
    "Can it count plain shapes?",
    "Can it count in photographs and other datasets?",
    "Which images are hard?",
    "Does the prompt matter?",
)

CONFIG_TERMS = {
    "binding": Term("Targets among distractors", "Can it count only the objects that the question names?"),
    "magnitude": Term("Number or area", "Does it count, or does it measure how much ink and space the objects take?"),
    "arrangement": Term("Arrangement and size", "Do grids, clusters, overlaps, sizes or counts up to 200 matter?"),
    "anchor": Term("Other example numbers", "Does it copy the number that the prompt gives as an example answer?"),
    "subitizing": Term("Small counts", "Up to which count is it reliably right? People manage about four at a glance."),
    "occlusion": Term("Partly hidden objects", "Does it still count objects that overlap, or lie behind something?"),
    "scenes": Term("Cluttered scenes", "Can it count one kind of picture among others, and answer 0 if it is absent?"),
}
PROMPT_SET_TERMS = {  # by the name of the built-in set
    "ladder": Term("no example number", "The grid's five prompts are asked without “eg.{10}”."),
    "paraphrases": Term("six wordings", "One request is worded in six ways, with no example number."),
    "point-then-count": Term("pointing first", "It answers at once, or after it gives each object's position."),
    "think-then-count": Term("thinking first", "It answers at once, or after it reasons step by step."),
}


def get_board_group(selection: RowSelection) -> str:
    """Return the one of `BOARD_GROUPS` that is the question which runs on `selection` answer."""
    if selection.drawn_config is None:
        return DATASET_GROUP
    if _list_prompt_terms(selection) or selection.drawn_config == ANCHOR_CONFIG:
        return PROMPT_GROUP
    return GRID_GROUP if selection.drawn_config == MAIN else IMAGE_GROUP


def format_board_name(run: Run) -> str:
    """Name the board of `run`. Whatever differs from the default comes first, because a narrow menu cuts the end."""
    selection, dataset_name = run.dataset, _get_dataset_term(run).name
    filters = [text for text in selection.filters if (text, selection.drawn_config) != (BASELINE_FILTER, MAIN)]
    parts = [term.name for term in [*_list_scorer_terms(run), *_list_prompt_terms(selection)]]
    parts += [term.name for term in _list_build_terms(selection)]
    parts += [format_identifier(text).replace("=", " is ", 1) for text in filters]
    extent = "all " if selection.whole else "sample of " if selection.limit or not selection.filters else ""
    question_count = f"{extent}{run.metrics.n:,} question{'s' if run.metrics.n > 1 else ''}"
    prefix = ", ".join(parts)
    has_other_seed = selection.build is not None and selection.build.seed != DEFAULT_SEED
    if prefix and (has_other_seed or get_board_group(selection) in (GRID_GROUP, PROMPT_GROUP)):
        return f"{prefix[0].upper()}{prefix[1:]} · {dataset_name}: {question_count}"
    return f"{dataset_name}: {', '.join([*parts, question_count])}"  # in these groups, the dataset is what differs


def describe_board(run: Run) -> str:
    """Describe the images, true counts, prompts and scorer of the board of `run`."""
    counts = (run.per_count or run.per_layout).count
    low, high = f"{min(counts):,.0f}", f"{max(counts):,.0f}"
    count_range = f"The true count is {low}." if low == high else f"True counts are {low} to {high}."
    terms = [*_list_prompt_terms(run.dataset), *_list_build_terms(run.dataset), *_list_scorer_terms(run)]
    return " ".join([_get_dataset_term(run).description, count_range, *(term.description for term in terms)]).strip()


def _get_dataset_term(run: Run) -> Term:
    selection = run.dataset
    if selection.build and selection.build.design is not None:
        return Term(f"Design “{format_identifier(selection.build.config)}”", _describe_design(selection.build.design))
    if selection.drawn_config == MAIN:
        return _get_grid_term(run)
    if config := selection.drawn_config:
        return CONFIG_TERMS.get(config, Term(config, "Images that vlm-count drew."))
    name = (
        selection.source if selection.config in (MAIN, selection.source) else f"{selection.source}/{selection.config}"
    )
    return Term(name, f"Images and true counts from the dataset {selection.source}.")


def _get_grid_term(run: Run) -> Term:
    """Name only the factors that the rows of `run` have."""
    name = "Black circles" if BASELINE_FILTER in run.dataset.filters else "Main grid"
    factors = [format_identifier(group.key["factor"]) for group in run.breakdowns["factor"]]
    if not (factors := [factor for factor in factors if factor != BASELINE]):
        return Term(name, "Black circles on white, the main grid's baseline condition.")
    if len(factors) == len({condition.factor for condition in CONDITIONS} - {BASELINE}):
        factors = ["colour", "shape", "texture", "background"]
    listed = " or ".join(filter(None, [", ".join(factors[:-1]), factors[-1]]))
    return Term(name, f"Shapes under one change of {listed}.")


def _describe_design(design: dict[str, Any]) -> str:
    """`design` is untrusted and not validated, so any key may be missing or have another type."""
    factors = design.get("factors")
    varied = " and ".join(map(format_identifier, factors)) if isinstance(factors, dict) else ""
    return f"Images from a user's design, which varies {varied or 'only the count'}."


@cache
def _read_built_in_prompts() -> dict[str, dict[str, str]]:
    return {name: read_prompts(str(path)) for name, path in BUILT_IN_PROMPT_SETS.items()}


def _list_prompt_terms(selection: RowSelection) -> list[Term]:
    terms = []
    if selection.prompts:
        name = next((name for name, prompts in _read_built_in_prompts().items() if prompts == selection.prompts), "")
        listed = shorten(", ".join(selection.prompts), 40, placeholder="…")
        terms.append(PROMPT_SET_TERMS.get(name, Term(f"prompts {name or listed}", f"The prompts are {listed}.")))
    if selection.instruction is not None:
        ending = shorten(selection.instruction, 60, placeholder="…")
        terms.append(
            Term(f"ending “{ending}”", "That replaces the default instruction.")
            if ending
            else Term("no instruction", "The questions do not say how to answer.")
        )
    return terms


def _list_build_terms(selection: RowSelection) -> list[Term]:
    build, terms = selection.build, []
    if (split := build.split if build else selection.split) not in (None, SPLIT):
        terms.append(Term(f"{split} split", f"These are not the rows of the {SPLIT} split."))
    if build is None:
        return terms
    if build.seed != DEFAULT_SEED:
        name = "private seed" if build.seed is None else f"seed {build.seed}"
        terms.append(Term(name, "Another seed gives other layouts than the default one."))
    if build.layouts_per_count > 1 and build.design is None:
        terms.append(Term(f"{build.layouts_per_count} times the layouts", "Each count has additional layouts."))
    if not terms and build.config in CONFIGS and not is_published(selection):
        terms.append(Term("other pixels", "The images differ from this release's default build."))
    return terms


def _list_scorer_terms(run: Run) -> list[Term]:
    names = [run.parser] if run.parser else []
    if run.scorer_version != SCORER_VERSION:
        names.append(f"scorer {run.scorer_version}")
    return [Term(f"read by {name}", f"Counts were read from the replies by {name}.") for name in names]


def is_published(selection: RowSelection) -> bool:
    """Return whether `selection` comes from the default build of a built-in config."""
    build = selection.build
    return bool(build and build.config in CONFIGS and build.fingerprint == CONFIGS[build.config].default_fingerprint)


def has_example_number(selection: RowSelection) -> bool | None:
    """Return whether the prompts of `selection` contain an example number, or None if that is mixed or unknown."""
    if selection.prompts:
        texts = [f"{template} {selection.instruction or ''}" for template in selection.prompts.values()]
    elif selection.instruction is not None:
        texts = [selection.instruction]
    else:
        return None if selection.drawn_config in (None, ANCHOR_CONFIG) else selection.drawn_config == MAIN
    results = {find_example_number(text) is not None for text in texts}
    return results.pop() if len(results) == 1 else None
