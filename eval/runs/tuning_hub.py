"""Push a tuning to a model repo on the Hub, with a card. No image, file name or path is sent."""

import json
import shlex
import textwrap
from os import PathLike
from pathlib import Path

from huggingface_hub import ModelCardData

from dataset_builder.card import CARD_FILE
from eval.interventions.tuning import ADAPTER_BASE_KEY, METHOD_FILES, Manifest, open_tuning
from eval.metadata import MANIFEST_FILE
from eval.models.checkpoints import ADAPTER_CONFIG
from eval.runs.hub import WITHHELD, check_no_secrets
from eval.stats.conformal import CountInterval
from vlm_count.errors import UserError
from vlm_count.hub import Repo, is_repo_id
from vlm_count.names import get_public_name
from vlm_count.terminal import sanitize_text

METHOD_DESCRIPTIONS = {
    "gains": "It holds gains, which change how much each attention head attends to the image.",
    "readout": "It holds a read-out, a small head on frozen states. Its counts are not the model's replies.",
    "lora": "It holds a standard PEFT adapter, which transformers also loads without vlm-count.",
}
MAX_LABELS_ON_CARD = 50
EXAMPLE_COUNT = 10


def push_tuning(
    tuning: str | PathLike[str],
    repo_id: str,
    public: bool = False,
    create_pr: bool = False,
    include_private: bool = False,
) -> str:
    """Upload what `tune` wrote to a model repo on the Hub, whose id `tuned` then takes. The report stays local.

    Args:
        tuning: The `out` of `tune`.
        repo_id: The repo, as OWNER/NAME. It is created if it is missing, and an earlier tuning in it is replaced.
        public: Whether a new repo is public.
        create_pr: Whether to open a pull request, for a repo of another user.
        include_private: Whether to send the group pattern and the column names to any repo. By default they go only
            to a private repo that the user owns.

    Returns:
        A status line.
    """
    stored, repo = open_tuning(Path(tuning)), Repo(repo_id, "model")
    if (manifest := stored.manifest) is None:
        raise UserError(f"{tuning} has no {MANIFEST_FILE} in its report directory. Run `tune` again to write one.")
    if not (include_private or (not create_pr and repo.is_private_to_user(if_new=not public))):
        manifest = _redact_manifest(manifest)
    texts = {MANIFEST_FILE: manifest.model_dump_json(), CARD_FILE: _build_card(manifest, repo_id)}
    if path := stored.paths.get(ADAPTER_CONFIG):
        config = json.loads(path.read_bytes())
        config[ADAPTER_BASE_KEY] = get_public_name(config.get(ADAPTER_BASE_KEY) or "")
        texts[ADAPTER_CONFIG] = json.dumps(config, indent=2)
    check_no_secrets(texts, Path(tuning))
    repo.check_writable(public, create_pr)
    existing_names = set(repo.list_files().files) - {".gitattributes"}
    if existing_names and MANIFEST_FILE not in existing_names:
        raise UserError(f"{repo_id} holds files that are not a tuning, such as {min(existing_names)}. Name a new repo.")
    files: dict[str, Path | bytes] = {**stored.paths, **{name: text.encode() for name, text in texts.items()}}
    outdated_names = [name for names in METHOD_FILES.values() for name in names if name not in files]
    # The title identifies a pull request, so it differs between tunings.
    url = repo.create_commit(files, f"Add the tuning {stored.digest[:16]}", outdated_names, create_pr)
    return f"Pushed {stored.name}: {url}\nUse it with --tuned {repo_id}"


def _redact_manifest(manifest: Manifest) -> Manifest:
    """A group pattern may quote part of a file name. `WITHHELD` records that the tuning had groups."""
    has_groups = manifest.dataset.group_pattern or manifest.dataset.columns.get("group")
    dataset = manifest.dataset.model_copy(update={"columns": {}, "group_pattern": WITHHELD if has_groups else None})
    return manifest.model_copy(update={"dataset": dataset})


def _build_card(manifest: Manifest, repo_id: str) -> str:
    """Text from the user appears only in code blocks, where it is not read as Markdown."""
    record, labels = manifest.record, list(manifest.labels)[:MAX_LABELS_ON_CARD]
    header = ModelCardData(
        base_model=record.model if record.commit and is_repo_id(record.model) else None,
        library_name="peft" if manifest.method == "lora" else None,
        tags=["vlm-count", "object-counting", manifest.method],
    )
    options = ["--model", record.model, "--tuned", repo_id, "--label", next(iter(labels), "LABEL")]
    facts = [
        f"Base model: {record.model}{f' at {record.commit}' if record.commit else ''}",
        f"Trained on: {record.trained_on}",
        f"Settings:   {manifest.prompt.model_dump_json()}",
    ]
    return f"""---
{header.to_yaml()}
---

# A vlm-count tuning

This tuning makes one vision-language model count particular objects. {METHOD_DESCRIPTIONS[manifest.method]}

{_format_code([f"python -m eval predict {shlex.join(options)} photos/"])}

## Training

{_format_code(facts)}

## Labels

Each count comes with a 90% range, from the errors on held-out images.
It holds for images like those of the training set.

{_format_code([_describe_label(manifest, label) for label in labels])}

`{MANIFEST_FILE}` holds the held-out counts, and hashes of the training images,
with which vlm-count refuses to score the tuning on them.
"""


def _describe_label(manifest: Manifest, label: str) -> str:
    pairs = manifest.held_out.get(label, [])
    if (interval := CountInterval.from_pairs(pairs)) is None:
        return f"{label}: {len(pairs)} held-out counts, too few for a range"
    low, high = interval.compute_bounds(EXAMPLE_COUNT)
    return f"{label}: {len(pairs)} held-out counts; a count of {EXAMPLE_COUNT} has the range {low} to {high}"


def _format_code(lines: list[str]) -> str:
    return textwrap.indent("\n".join(map(sanitize_text, lines)), "    ")
