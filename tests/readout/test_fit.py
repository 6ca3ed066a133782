import json

import pytest
import torch
from safetensors.torch import save_file

from eval.readout import ImageFeatures, ReadoutExample, fit_readout, load_readout
from eval.readout.fit import render_density
from eval.readout.grids import StateGrid
from eval.readout.model import FORMAT_VERSION, HEADER_KEY
from vlm_count.errors import UserError

SIDE, STATE_WIDTH, CELL_PIXELS = 8, 12, 10
LABELS = ("apples", "pears")


def create_examples(seeds, has_points=True, max_count=8):
    """Each object of a label adds to one dimension of a cell's noisy state. The labels' counts are independent."""
    examples = []
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        states = 0.1 * torch.randn(SIDE, SIDE, STATE_WIDTH, generator=generator)
        features = ImageFeatures((StateGrid(states, (0, 0, 1, 1)),), SIDE * CELL_PIXELS, SIDE * CELL_PIXELS)
        for dimension, label in enumerate(LABELS):
            count = int(torch.randint(max_count + 1, (), generator=generator))
            cells = torch.randperm(SIDE**2, generator=generator)[:count]
            rows, columns = cells // SIDE, cells % SIDE
            states[rows, columns, dimension] += 3
            points = ((torch.stack([columns, rows], dim=1) + 0.5) * CELL_PIXELS).tolist()
            examples.append(ReadoutExample(features, label, count, points if has_points else None))
    return examples


def compute_mean_error(readout, examples):
    errors = [abs(readout.predict_count(example.features, example.label) - example.count) for example in examples]
    return sum(errors) / len(errors)


@pytest.fixture
def readout(monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 2)
    return fit_readout(create_examples(range(4)))


@pytest.mark.slow
@pytest.mark.parametrize("has_points", [True, False])
def test_labels_of_one_image_are_learned_from_30_images(has_points, monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 30)
    readout = fit_readout(create_examples(range(30), has_points))
    assert readout.labels == LABELS
    assert compute_mean_error(readout, create_examples(range(100, 130))) < 1.1  # half that of the best constant
    assert not readout.head.peak_weights.any()  # on so small a grid, neighbouring objects share a peak


@pytest.mark.slow
def test_points_localize_separate_objects(monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 40)
    readout = fit_readout(create_examples(range(20), max_count=1))
    assert readout.head.peak_weights.tolist() == [0.5, 0.5]
    test_examples = create_examples(range(100, 110), max_count=1)
    assert compute_mean_error(readout, test_examples) <= 0.1
    for example in filter(lambda example: example.count, test_examples):
        [[x, y]], [grid] = example.points, example.features.grids
        density = readout.head(readout.head.project_states(grid.states))[..., LABELS.index(example.label)]
        row, column = divmod(int(density.argmax()), SIDE)
        assert max(abs(row - y // CELL_PIXELS), abs(column - x // CELL_PIXELS)) <= 1


def test_unknown_label_is_rejected(readout):
    with pytest.raises(UserError, match=r"never learned the label 'plums'.*'apples', 'pears'"):
        readout.predict_count(create_examples([0])[0].features, "plums")


def test_other_state_width_is_rejected(readout):
    with pytest.raises(UserError, match="width 12, got 5"):
        readout.predict_count(ImageFeatures((StateGrid(torch.zeros(2, 2, 5), None),), 1, 1), "apples")


def test_seed_determines_fit(readout):
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        same, other = (fit_readout(create_examples(range(4)), seed) for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(same.head.output.weight, readout.head.output.weight)
    assert not torch.equal(other.head.output.weight, readout.head.output.weight)


@pytest.mark.parametrize("count", [0, 7, 20_000])
def test_constant_states_give_constant_count(count, monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 2)
    features = ImageFeatures((StateGrid(torch.ones(2, 2, STATE_WIDTH), None),), 1, 1)
    predicted_count = fit_readout([ReadoutExample(features, "apples", count)]).predict_count(features, "apples")
    assert predicted_count == pytest.approx(count, rel=0.01)


def test_density_keeps_mass_of_points_outside_grid():
    grid = StateGrid(torch.zeros(4, 6, 1), (0.25, 0, 0.75, 1))
    features = ImageFeatures((grid,), 120, 40)
    density = render_density(grid, ReadoutExample(features, "apples", 2, [[0, 0], [1e30, 39]]))
    assert float(density.sum()) == pytest.approx(2)
    assert density.flatten().topk(2).indices.sort().values.tolist() == [0, 23]
    assert render_density(grid, ReadoutExample(features, "apples", 3, [[0, 0]])) is None
    assert not render_density(grid, ReadoutExample(features, "apples", 0, [])).any()


def test_file_round_trip(readout, tmp_path):
    readout.save(path := tmp_path / "readout.safetensors")
    loaded = load_readout(path)
    assert loaded.labels == LABELS
    torch.testing.assert_close(loaded.head.state_dict(), readout.head.state_dict(), atol=0, rtol=0)


def test_invalid_files_are_rejected(readout, tmp_path):
    path, tensors = tmp_path / "readout.safetensors", readout.head.state_dict()
    with pytest.raises(UserError, match="missing"):
        load_readout(path)
    for header_changes, tensor_changes, message in [
        ({"format_version": FORMAT_VERSION + 1}, {}, "newer format"),
        ({"labels": ["apples"]}, {}, "damaged"),
        ({}, {"mean": torch.full([STATE_WIDTH], torch.nan)}, "not finite"),
    ]:
        header = {"format_version": FORMAT_VERSION, "labels": LABELS} | header_changes
        save_file(tensors | tensor_changes, path, {HEADER_KEY: json.dumps(header)})
        with pytest.raises(UserError, match=message):
            load_readout(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="damaged"):
        load_readout(path)
