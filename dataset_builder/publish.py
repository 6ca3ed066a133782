"""Publish a built dataset to the Hugging Face Hub."""

from pathlib import Path

import yaml

from dataset_builder.card import CARD_FILE, Build, download_builds, read_all_builds, render_card, replace_builds
from dataset_builder.defaults import SPLIT
from vlm_count.errors import UserError
from vlm_count.hub import Repo

BENCHMARK_FILE = "eval.yaml"


def push_dataset(folder: str | Path, repo_id: str, public: bool = False) -> str:
    """Upload a built dataset in one commit. Other configs in the repository are kept.

    Args:
        folder: The directory that `build_dataset` wrote.
        repo_id: The dataset repository, as OWNER/NAME.
        public: Whether a newly created repository is public.

    Returns:
        The URL of the commit.

    Raises:
        UserError: If `folder` is not a built dataset, or the repository is not writable or has other content.
    """
    directory, repo = Path(folder).expanduser(), Repo(repo_id)
    builds = read_all_builds(directory)
    if not builds:
        raise UserError(
            f"{directory} is not a dataset that the builder made. Draw one with `python -m dataset_builder`."
        )
    repo.check_writable(public)
    listing = repo.list_files()
    published = download_builds(repo, listing)
    if not published and listing.files.keys() - {".gitattributes", CARD_FILE}:
        raise UserError(f"{repo_id} holds something other than this dataset. Choose another repo.")
    merged_builds = replace_builds(published, builds)
    files: dict[str, Path | bytes] = {build.data_file: directory / build.data_file for build in builds}
    files |= {build.sheet_file: directory / build.sheet_file for build in builds}
    files[CARD_FILE] = render_card(merged_builds).encode()
    if any(build.split == SPLIT for build in merged_builds):
        files[BENCHMARK_FILE] = _render_benchmark(merged_builds).encode()
    replaced = {build.data_file for build in published} - {build.data_file for build in merged_builds}
    return repo.create_commit(
        files, f"Publish {', '.join(dict.fromkeys(build.config for build in builds))}", delete=replaced
    )


def _render_benchmark(builds: list[Build]) -> str:
    """Declare one task of a Hub benchmark for each test split. The format has no field for lower-is-better scores."""
    benchmark = {
        "name": "vlm-count",
        "description": "Counting objects in controlled images. The score is exact-match accuracy in percent. A "
        "result's notes give its mean relative count error (MRCE), for which lower is better.",
        "tasks": [
            {"id": build.config, "config": build.config, "split": SPLIT} for build in builds if build.split == SPLIT
        ],
    }
    return yaml.safe_dump(benchmark, sort_keys=False)
