"""The train split is disjoint from every test split, and works wherever the test split does."""

from dataclasses import replace

import pytest
from datasets import load_dataset

from dataset_builder import build_dataset, push_dataset
from dataset_builder.card import read_builds
from dataset_builder.configs import CONFIGS
from eval import check_runs
from space.images import ImageProvider
from tests.conftest import shrink_main


@pytest.mark.parametrize("name", CONFIGS)
def test_train_and_test_layouts_are_disjoint(name):
    config = replace(CONFIGS[name], layouts=dict.fromkeys(list(CONFIGS[name].layouts)[2:6], 1))

    def collect_positions(seed, split):
        scenes = (next(iter(config.draw(layout))).scene for layout in config.iter_layouts(seed, 2, split))
        return {tuple((item.x, item.y) for item in scene.items) for scene in scenes}

    train = collect_positions(0, "train")
    assert len(train) == 8
    assert not any(train & collect_positions(seed, "test") for seed in range(10))


@pytest.mark.slow
def test_train_split_loads_runs_and_publishes(tmp_path, monkeypatch, evaluate, hub):
    shrink_main(monkeypatch)
    directory = tmp_path / "built"
    [test] = build_dataset(directory)
    build_dataset(directory, layouts_per_count=2, splits="train")
    assert read_builds(directory) == {"main": test}
    push_dataset(directory, "ada/data")
    for loaded in (load_dataset(str(directory)), load_dataset("ada/data")):
        assert (len(loaded["test"]), len(loaded["train"])) == (400, 800)
        assert not set(loaded["test"]["id"]) & set(loaded["train"]["id"])
    [stored] = evaluate(dataset=directory, split="train", limit=2)
    assert stored.predictions["layout_id"].str.startswith("train-").all()
    assert check_runs(stored.folder) == {stored.folder: []}
    assert ImageProvider([]).get_image_uri(stored.run, stored.predictions.iloc[0]).startswith("data:image/png")
