"""Training conversations in JSON or JSON Lines: LLaVA's format, and ShareGPT's as LLaMA-Factory reads it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from eval.data.annotations.answers import NOT_ONE_IMAGE, AnsweredQuestion, build_source
from eval.data.annotations.files import SplitLoaders, list_candidates, locate_images, make_single_loader, read_head
from eval.data.local import read_table
from eval.data.source import DataSource
from vlm_count.errors import UserError, summarize_exception

Record = dict[Any, Any]
TURN_KEYS = ("conversations", "messages")
IMAGE_KEYS = ("image", "images")
USER_ROLES = ("human", "user")
ASSISTANT_ROLES = ("gpt", "assistant")
_REFERS_TO_EARLIER_TURN = re.compile(r"\b(?:them|they|those|these|how many (?:are|were)(?! there))\b", re.IGNORECASE)


def find_splits(path: Path, columns: Mapping[str, str]) -> SplitLoaders:
    """Detect conversations with no count field, at or in `path`. `columns` are the `--column` overrides."""
    files = [] if columns.get("count") else list(filter(_has_turns, list_candidates(path, ".json", ".jsonl")))
    read_file = partial(_read_file, columns=columns)
    if len(files) > 1 and all(file.stem.startswith(("train", "val", "test")) for file in files):
        return {file.stem: partial(read_file, file) for file in files}
    return make_single_loader(files, read_file)


def _has_turns(file: Path) -> bool:
    head = read_head(file)
    return bool(re.search(r'"(conversations|messages)"\s*:\s*\[', head)) and not re.search(r'"count"\s*:', head)


def _read_file(file: Path, columns: Mapping[str, str]) -> DataSource:
    entries, left_out = [], Counter[str]()
    for row_number, row in read_table(file, IMAGE_KEYS).to_dict("index").items():
        record = {key: value for key, value in row.items() if pd.isna(value) is not True}
        try:
            turns: list[Record] = next((record[key] for key in TURN_KEYS if key in record), [])
            image_names, exchanges = _list_images(record, turns), list(_list_exchanges(turns))
        except (AttributeError, KeyError, TypeError) as error:
            problem = f"a turn lacks {error}" if isinstance(error, KeyError) else summarize_exception(error)
            raise UserError(f"Row {row_number} of {file} is not a LLaVA or ShareGPT conversation: {problem}.") from None
        if len(image_names) != 1:
            left_out[NOT_ONE_IMAGE] += 1
            continue
        left_out["conversations with no answered question"] += not exchanges
        scalars = {
            key: value for key, value in record.items() if key not in IMAGE_KEYS and not isinstance(value, list | dict)
        }
        for index, (question, answer) in enumerate(exchanges):
            if index > 0 and _REFERS_TO_EARLIER_TURN.search(question):
                left_out["questions that refer to an earlier turn"] += 1
            else:
                entries.append((image_names[0], f"row {row_number}", question, answer, scalars))
    located = locate_images(file, [entry[0] for entry in entries])
    questions = [
        AnsweredQuestion(row_name, image, question, answer, scalars | {"file_name": file_name})
        for (file_name, image), (_, row_name, question, answer, scalars) in zip(located, entries, strict=True)
    ]
    return build_source(file, questions, columns, left_out)


def _list_images(record: Record, turns: list[Record]) -> list[str]:
    """List the image paths in `record`, or else those in the content parts of `turns`."""
    images = next((record[key] for key in IMAGE_KEYS if key in record), None)
    if images is None:
        parts = [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]
        images = [part["image"] for part in parts if part.get("image")]
    return [str(image) for image in images] if isinstance(images, list) else [str(images)]


def _list_exchanges(turns: list[Record]) -> Iterator[tuple[str, str]]:
    """Yield the text of each user turn with that of the assistant turn after it."""
    for (role, question), (next_role, answer) in pairwise(map(_parse_turn, turns)):
        if role in USER_ROLES and next_role in ASSISTANT_ROLES:
            yield question, answer


def _parse_turn(turn: Record) -> tuple[str, str]:
    role, content = (turn["from"], turn["value"]) if "from" in turn else (turn["role"], turn["content"])
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if part.get("text"))
    return role.strip().lower(), "" if content is None else str(content)
