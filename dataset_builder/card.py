"""The dataset card. Its YAML header is also the record of which files make up the dataset."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import DatasetCardData, metadata_load
from pydantic import BaseModel

from dataset_builder.configs import CONFIGS
from dataset_builder.defaults import MAIN, SPLIT
from dataset_builder.designs.design import Design, StoredDesign
from dataset_builder.examples import OPENMOJI, USER_FILES, Config
from dataset_builder.openmoji import CREDIT
from dataset_builder.rows import COLUMNS
from vlm_count.errors import UserError
from vlm_count.hub import Listing, Repo

CARD_FILE = "README.md"
SHEET_FILE = "contact-sheet.png"
CONFIGS_WITH_SHEETS = ("occlusion", "scenes")  # the other built-in configs come with the sheet of `main`
FORMAT_VERSION = 1
LICENCE_NOTES = {  # from the least to the most restrictive
    OPENMOJI: f"{CREDIT} They were scaled, rotated and composed, and the images that show them have the same licence.",
    USER_FILES: "Some images show the author's own files, which keep their own licences.",
}
# With no card, `datasets` would load whichever configs a first build had drawn so far as one table.
UNFINISHED_CARD = f"---\nconfigs:\n- config_name: {MAIN}\n  data_files: this-build-is-unfinished\n---\n"


class Build(BaseModel, frozen=True):
    """The record of one built split of a config."""

    config: str
    seed: int | None  # None only in a published run, which redacts a private dataset's seed
    layouts_per_count: int
    rows: int
    fingerprint: str
    split: str = SPLIT
    # Left as stored, so that a run opens whether or not this release could draw its design.
    design: dict[str, Any] | None = None

    def read_design(self) -> Design | None:
        """Parse the stored design, or return None for a built-in config."""
        return None if self.design is None else StoredDesign.from_dict(self.design)

    def get_config(self) -> Config:
        """Return the config that generated this split."""
        design = self.read_design()
        return design.build_config() if design else CONFIGS[self.config]

    @property
    def sheet_config(self) -> str:
        return self.config if self.design is not None or self.config in CONFIGS_WITH_SHEETS else MAIN

    @property
    def sheet_file(self) -> str:
        return SHEET_FILE if self.sheet_config == MAIN else f"contact-sheet-{self.config}.png"

    @property
    def data_file(self) -> str:
        return f"{self.config}/{self.split}-{self.fingerprint}.parquet"


def read_builds(directory: Path, split: str = SPLIT) -> dict[str, Build]:
    """Return the builds of `split` in `directory`, by config name."""
    return {build.config: build for build in read_all_builds(directory) if build.split == split}


def replace_builds(builds: list[Build], new_builds: list[Build]) -> list[Build]:
    """Merge `new_builds` into `builds`.

    All splits of an earlier version of a design are dropped, because their conditions and columns may differ.
    """
    designs = {build.config: build.design for build in new_builds}
    kept = [build for build in builds if designs.get(build.config, build.design) == build.design]
    return list({(build.config, build.split): build for build in [*kept, *new_builds]}.values())


def read_all_builds(directory: Path) -> list[Build]:
    """Return the builds that the card of `directory` lists, or [] if the builder did not write the card."""
    card = directory / CARD_FILE
    record = (metadata_load(card) or {}).get("vlm_count") if card.is_file() else None
    if record is None:
        return []
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{directory} was built by a newer vlm-count: its format_version is {record['format_version']}, and this "
            f"release reads up to {FORMAT_VERSION}. Upgrade to use it."
        )
    return [Build(**build) for key in ("builds", "train_builds") for build in record.get(key, [])]


def download_builds(repo: Repo, listing: Listing) -> list[Build]:
    """Return the builds that the card of `repo` lists at the commit of `listing`, or [] if it lists none."""
    return read_all_builds(repo.download_file(CARD_FILE, listing.commit).parent) if CARD_FILE in listing.files else []


def render_card(builds: list[Build]) -> str:
    """Render the README.md of a dataset that consists of `builds`."""
    builds = sorted(builds, key=lambda build: build.config != MAIN)
    by_config = {build.config: [other for other in builds if other.config == build.config] for build in builds}
    configs = {name: splits[0].get_config() for name, splits in by_config.items()}
    extra_columns = {
        column: (kind, f"{', '.join(f'`{name}`' for name in configs if column in configs[name].columns)}: {meaning}")
        for config in configs.values()
        for column, (kind, meaning) in config.columns.items()
    }
    header = DatasetCardData(
        pretty_name="vlm-count",
        license=get_licence_id(configs.values()),
        language=["en"],
        task_categories=["visual-question-answering"],
        tags=["counting", "synthetic"],
        configs=[
            {
                "config_name": name,
                "default": name == builds[0].config,
                # `datasets` keys its cache by this header, so new content must change it.
                "description": f"Fingerprint {' '.join(build.fingerprint for build in splits)}",
                "data_files": [{"split": build.split, "path": build.data_file} for build in splits],
            }
            for name, splits in by_config.items()
        ],
        vlm_count={
            "format_version": FORMAT_VERSION,
            "builds": [build.model_dump(exclude_defaults=True) for build in builds if build.split == SPLIT],
            # A separate key, because a release without splits would read these as test rows.
            "train_builds": [build.model_dump(exclude_defaults=True) for build in builds if build.split != SPLIT],
        },
    )
    return _CARD_TEMPLATE.format(
        header=header.to_yaml(),
        licence=render_licence(configs.values()),
        first=builds[0].config,
        split=builds[0].split,
        sections="\n".join(dict.fromkeys(map(_render_section, builds))),
        builds="\n".join(
            f"| `{build.config}` | {build.split} | {configs[build.config].description} | {build.rows:,} "
            f"| {build.seed} | {build.layouts_per_count} | `{build.fingerprint}` |"
            for build in builds
        ),
        columns="\n".join(
            f"| `{name}` | {kind} | {meaning} |" for name, (kind, meaning) in (COLUMNS | extra_columns).items()
        ),
    )


def _list_licences(configs: Iterable[Config]) -> list[str]:
    return sorted({licence for config in configs for licence in config.licences}, key=list(LICENCE_NOTES).index)


def get_licence_id(configs: Iterable[Config]) -> str:
    """Return the Hub's identifier of the most restrictive licence among the images of `configs`."""
    return ["mit", *_list_licences(configs)][-1]


def render_licence(configs: Iterable[Config]) -> str:
    """Render the Markdown paragraph that gives the licences and credits of the images of `configs`."""
    notes = [LICENCE_NOTES[licence] for licence in _list_licences(configs)]
    if not notes:
        return "MIT. A program drew every image and computed every label."
    return " ".join([*notes, "A program drew the rest and computed every label, under the MIT licence."])


def _render_section(build: Build) -> str:
    if build.sheet_config == MAIN:
        return _BUILT_IN_SECTION.format(sheet=build.sheet_file)
    if build.design is None:
        return f"![Conditions of {build.config}]({build.sheet_file})\n"
    design = yaml.safe_dump(build.design, sort_keys=False, default_flow_style=None, allow_unicode=True)
    return _DESIGN_SECTION.format(name=build.config, design=design, sheet=build.sheet_file)


_BUILT_IN_SECTION = """\
In `main`, each layout of 1 to 50 objects appears under 40 conditions that change one property at a time, with five
prompts from generic to compositional.

![The 40 conditions]({sheet})
"""

_DESIGN_SECTION = """\
`{name}` shows each layout under every condition of this design. `python -m dataset_builder --design FILE` draws it.

```yaml
{design}```

![Conditions of {name}]({sheet})
"""

_CARD_TEMPLATE = """\
---
{header}
---

# vlm-count

Drawn images that test whether a vision-language model can count.

{sections}
```python
from datasets import load_dataset

rows = load_dataset("FOLDER", "{first}", split="{split}")  # from the Hub: "OWNER/NAME"
```

| config | split | varies | rows | seed | layouts multiplied by | fingerprint |
|---|---|---|---|---|---|---|
{builds}

The fingerprint hashes the pixels and all other columns. Scores are comparable only between equal fingerprints.

## Columns

| column | type | meaning |
|---|---|---|
{columns}

## Licence

{licence}

## Citation

The grid of `main` follows the paper below. The images are drawn independently, so scores on them are not the paper's.

```bibtex
@misc{{sengupta2025count,
  title  = {{Can Vision-Language Models Count? A Synthetic Benchmark and Analysis of Attention-Based Interventions}},
  author = {{Sengupta and Moradinasab and Liu and Brown}},
  year   = {{2025}},
  eprint = {{2511.17722}},
  archivePrefix = {{arXiv}}
}}
```
"""
