"""User-defined prompt templates (`--prompts`): reading them, and rendering them for a dataset's rows.

A template's `{column}` fields are only searched and substituted, never passed to `str.format` or evaluated.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from text_to_num import alpha2digit

from dataset_builder.questions import replace_instruction
from eval.data.digests import compute_image_digests
from eval.data.schema import raise_row_errors, standardize_table
from eval.data.source import DataSource
from eval.metrics.core import MAX_GROUPS
from vlm_count.errors import UserError, create_unknown_name_error
from vlm_count.names import normalize_name
from vlm_count.yaml_files import Comment, list_comments, read_yaml

# A field starts with a letter and holds no quote or comma, so {10}, {}, {x, y} and {"count": 3} are literal text.
_FIELD = r"""\{\s*([^\W\d][^{}"',\n]*)\}"""
_DOUBLED_OR_FIELD = re.compile(r"\{\{((?:[^{}]|\{[^{}]*\})*)\}\}|" + _FIELD)
# The ids of a synthetic row contain its count.
COUNT_LEAKING_COLUMNS = ("count", "count_bucket", "points", "id", "layout_id", "image_id")
LEAKAGE_THRESHOLD = 0.9  # of the rows; a column that states the count less often may be a deliberate hint
_LEVEL_COLUMN_PREFIX = "{question} at "  # of a column with the dataset's original question at one prompt level
_IN_THE_IMAGE = r" in (?:this|the) (?:image|picture|photo)"
_LABELLED_QUESTIONS = re.compile(
    rf"count the number of (.+){_IN_THE_IMAGE}\.|how many (.+) are(?: there|(?: there)?{_IN_THE_IMAGE})\?",
    re.IGNORECASE,
)
BUILT_IN_PROMPT_SETS = {file.stem: file for file in sorted((Path(__file__).parent / "prompt_sets").glob("*.yaml"))}
MAX_PROMPTS = MAX_GROUPS
MAX_TEMPLATE_LENGTH = 20_000  # characters
QUOTING_HINT = (
    """Put a template in "double quotes" if it starts with {, or contains a colon or a #. """
    "If it has a backslash, use 'single quotes'."
)
# What the escape sequences of YAML and Python make of LaTeX commands such as \boxed, \frac, \right and \text.
ACCIDENTAL_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x85]|\r(?!\n)|\t(?=ext[a-z]*\{|imes\b)")
ESCAPE_LETTERS = dict(zip("\0\a\b\t\v\f\r\x1b\x85", "0abtvfreN", strict=True))


def read_prompts(prompt_source: str | Mapping[str, str]) -> dict[str, str]:
    """Return {name: template} in order, from `prompt_source`: a YAML file, a built-in set's name, or a mapping."""
    if isinstance(prompt_source, Mapping):
        return _validate_prompts(prompt_source, "`prompts`")
    path = _resolve_prompt_file(prompt_source)
    try:
        content = read_yaml(path)
    except UserError as error:
        raise UserError(f"{error}\n{QUOTING_HINT}" if path.is_file() else str(error)) from None
    prompts = _validate_prompts(content, str(path))
    comments = {
        comment.preceding_value: comment for comment in list_comments(path) if not _is_intended_comment(comment)
    }
    for name, template in prompts.items():
        if comment := comments.get(template):
            raise UserError(
                f"In {path}, YAML cuts the prompt {name!r} off at the # after {template[-30:]!r}, and drops "
                f"{comment.text[:30]!r}. {QUOTING_HINT} If it is a comment, move it to a separate line."
            )
    return prompts


def _is_intended_comment(comment: Comment) -> bool:
    """Return whether `comment` follows two spaces, and its # is neither the word "number" nor a colour code."""
    return comment.line_prefix.endswith("  ") and not re.match(r"#(\S|\s+of\b)", comment.text)


def _resolve_prompt_file(prompt_source: str) -> Path:
    path = Path(prompt_source).expanduser()
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return path
    if built_in_file := BUILT_IN_PROMPT_SETS.get(normalize_name(prompt_source).replace(" ", "-")):
        return built_in_file
    raise create_unknown_name_error("prompt file or set", prompt_source, BUILT_IN_PROMPT_SETS)


def _validate_prompts(content: Any, origin: str) -> dict[str, str]:
    if not content or not isinstance(content, Mapping):
        raise UserError(f"{origin} must map names to templates, such as `short: How many objects are there?`.")
    if len(content) > MAX_PROMPTS:
        raise UserError(f"{origin} has {len(content):,} prompts, and a run takes at most {MAX_PROMPTS}.")
    if len(set(map(normalize_name, content)) - {""}) < len(content):
        raise UserError(f"Each prompt in {origin} needs a name that differs by more than letter case or spacing.")
    for name, template in content.items():
        if not isinstance(template, str):
            raise UserError(f"The prompt {name!r} in {origin} is a list or a mapping, not a string. {QUOTING_HINT}")
        if not template.strip():
            raise UserError(f"The prompt {name!r} in {origin} has an empty template.")
        if escape := ACCIDENTAL_ESCAPE.search(template):
            raise UserError(_describe_control_character(name, origin, escape))
        if len(template) > MAX_TEMPLATE_LENGTH:
            raise UserError(
                f"The prompt {name!r} in {origin} has {len(template):,} characters, and the maximum is "
                f"{MAX_TEMPLATE_LENGTH:,}."
            )
    # YAML appends a line break to a block scalar, which is not part of the question.
    return {name.strip(): template.rstrip("\n") for name, template in content.items()}


def _describe_control_character(name: str, origin: str, match: re.Match[str]) -> str:
    letter = ESCAPE_LETTERS.get(match[0], f"x{ord(match[0]):02x}")
    return (
        f"The prompt {name!r} in {origin} contains the control character U+{ord(match[0]):04X} before "
        f"{match.string[match.end() :][:10]!r}, because \\{letter} is an escape sequence. To keep the backslash, "
        "double it, or use 'single quotes' in YAML or a raw string in Python."
    )


def split_template(template: str) -> list[str]:
    """Split `template` into alternating literal text and field names, starting and ending with text.

    Doubled braces are an escape for single braces.
    """
    parts, end = [""], 0
    for match in _DOUBLED_OR_FIELD.finditer(template):
        doubled, field = match.groups()
        first, *others = ["", field.strip(), ""] if field else _wrap_in_braces(re.split(_FIELD, doubled))
        parts[-1] += template[end : match.start()] + first
        parts += others
        end = match.end()
    parts[-1] += template[end:]
    return parts


def _wrap_in_braces(parts: list[str]) -> list[str]:
    parts[0] = "{" + parts[0]
    parts[-1] += "}"
    return parts


def list_template_fields(template: str) -> list[str]:
    """List the distinct field names of `template`, in order of appearance."""
    return list(dict.fromkeys(split_template(template)[1::2]))


def fill_template(parts: list[str], values: Mapping[str, str]) -> str:
    """Join the `parts` from `split_template`, inserting `values` verbatim, including any braces."""
    return "".join(values[part] if index % 2 else part for index, part in enumerate(parts))


def expand_prompts(source: DataSource, prompts: dict[str, str]) -> DataSource:
    """Repeat each counting subject of `source` once for each of `prompts`, a mapping of names to templates.

    `render_questions` fills in the questions later, for the selected rows only.
    """
    table = standardize_table(source, instruction="")
    table["question"] = [replace_instruction(question, "") for question in table["question"]]
    subject_ids = _assign_subject_ids(source, table)
    fields = {normalize_name(field) for template in prompts.values() for field in list_template_fields(template)}
    level_columns = {
        _LEVEL_COLUMN_PREFIX + level: subject_ids.map(rows["question"].groupby(subject_ids).first())
        for level, rows in table.groupby("prompt_level")
        if normalize_name(level) in fields
    }
    subjects = table.assign(**level_columns)[~subject_ids.duplicated()]
    crossed = subjects.loc[subjects.index.repeat(len(prompts))].assign(prompt_level=list(prompts) * len(subjects))
    crossed["id"] = crossed["image_id" if source.build else "id"] + "-" + crossed["prompt_level"]
    return replace(source.expand_rows(crossed), prompts=prompts)


def _assign_subject_ids(source: DataSource, table: pd.DataFrame) -> pd.Series:
    """Return an id for each row, which is equal for rows that differ only in their prompt level."""
    if source.build:
        return table.groupby("image_id").ngroup()
    if table["prompt_level"].nunique() == 1:
        return table.index.to_series()
    image_ids = table["image_id"] if "image_id" in table else compute_image_digests(source, table)["image"]
    keys = [image_ids, *(table[name] for name in ("count", "label", "factor", "level") if name in table)]
    # Within one prompt level, rows with equal keys are different subjects whose counts happen to be equal.
    occurrence = table.groupby([*keys, table["prompt_level"]], dropna=False).cumcount()
    return table.groupby([*keys, occurrence], dropna=False).ngroup()


def render_questions(source: DataSource, rows: pd.DataFrame) -> pd.DataFrame:
    """Set the question of each of `rows` to its rendered template. `source` comes from `expand_prompts`."""
    parts = {name: split_template(source.prompts[name]) for name in rows["prompt_level"].unique()}
    prompt_by_field = {field: name for name in parts for field in list_template_fields(source.prompts[name])}
    values = {field: _get_field_values(source, rows, field, name).tolist() for field, name in prompt_by_field.items()}
    questions, errors = [], {}
    for offset, (row, name) in enumerate(rows["prompt_level"].items()):
        row_values = {field: values[field][offset] for field in parts[name][1::2]}
        if empty_fields := [field for field, text in row_values.items() if not text]:
            errors[row] = f"it has no {empty_fields[0]} for the prompt {name!r}"
        questions.append(fill_template(parts[name], row_values))
    raise_row_errors(source, errors)
    return rows.assign(question=questions).drop(
        columns=[name for name in rows if name.startswith(_LEVEL_COLUMN_PREFIX)]
    )


def _get_field_values(source: DataSource, rows: pd.DataFrame, field: str, prompt: str) -> pd.Series:
    """Return the text of `field` in each row, or "" where it is missing. `prompt` is named in errors."""
    if normalize_name(field) == "label":
        return _get_labels(rows)
    columns = {normalize_name(name.removeprefix(_LEVEL_COLUMN_PREFIX)): name for name in reversed(rows.columns)}
    escape_hint = f"For literal braces, double them: {{{{{field}}}}}."
    if (name := columns.get(normalize_name(field))) is None:
        choices = [
            name for name in rows if name not in COUNT_LEAKING_COLUMNS and not name.startswith(_LEVEL_COLUMN_PREFIX)
        ]
        error = create_unknown_name_error("field", field, ["label", *choices])
        raise UserError(f"The prompt {prompt!r} does not fit {source.name}. {error} {escape_hint}")
    is_question = name == "question" or name.startswith(_LEVEL_COLUMN_PREFIX)
    if name in COUNT_LEAKING_COLUMNS or (
        not is_question and any(_is_count_leaked(table, name) for table in (rows, source.table))
    ):
        raise UserError(f"{{{field}}} in the prompt {prompt!r} would tell the model the true count. {escape_hint}")
    return _convert_to_text(rows[name])


def _convert_to_text(cells: pd.Series) -> pd.Series:
    text = cells.astype("str").fillna("").str.strip()
    return text.str.removesuffix(".0") if pd.api.types.is_float_dtype(cells) else text


def _get_labels(rows: pd.DataFrame) -> pd.Series:
    """Return each row's label, or else the subject of its question if that matches `_LABELLED_QUESTIONS`."""
    matches = (_LABELLED_QUESTIONS.fullmatch(question) for question in rows["question"])
    parsed_labels = pd.Series([(match[1] or match[2]) if match else "" for match in matches], rows.index)
    return _convert_to_text(rows["label"]).replace("", None).fillna(parsed_labels) if "label" in rows else parsed_labels


def _is_count_leaked(rows: pd.DataFrame, column: str) -> bool:
    """Return whether `column` states the count, as a caption may. With one distinct count, a match may be chance."""
    if rows["count"].nunique() < 2:
        return False
    pairs = pd.DataFrame({"text": _convert_to_text(rows[column]), "count": rows["count"]}).value_counts()
    leaking_row_count = sum(size for (text, count), size in pairs.items() if count in _extract_numbers(text))
    return leaking_row_count >= LEAKAGE_THRESHOLD * len(rows)


def _extract_numbers(text: str) -> list[float]:
    in_digits = alpha2digit(re.sub(r"[_/]", " ", text), "en", threshold=0)
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", in_digits)]
