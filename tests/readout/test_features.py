import numpy as np
import pytest
import torch
from PIL import Image

from eval.config import Settings
from eval.engine import LocalEngine
from eval.engine.startup import UNCHECKED_RESULT
from eval.models.processor import PromptProcessor
from eval.readout import ReadoutExample, collect_features, extract_features, fit_readout
from eval.readout.fit import render_density
from tests.helpers.engine import create_image, encode_image
from tests.helpers.formulas import disable_vision_attention
from tests.helpers.tiny_models import BUILDERS, TILING_VARIANTS, create_tiny_model
from vlm_count.errors import UserError

CASES = [
    *((family, {}) for family in BUILDERS),
    *TILING_VARIANTS,
]
WITHOUT_GEOMETRY = ("mllama", "vipllava")
SIZE, POINTS = (330, 230), [(205, 45), (95, 170)]


def create_engine(family="smolvlm", **processor_args):
    model, processor = create_tiny_model(family)
    settings = Settings(model="tiny", processor_args=processor_args)
    prompt_processor = PromptProcessor(processor, model.config, settings)
    return LocalEngine(model, prompt_processor, settings, startup_result=UNCHECKED_RESULT)


def draw_square(point=None):
    image = Image.new("RGB", SIZE, "white")
    if point:
        image.paste("red", (point[0] - 14, point[1] - 14, point[0] + 14, point[1] + 14))
    return encode_image(image)


@pytest.mark.parametrize(("family", "processor_args"), CASES)
def test_family_grids_match_pixels(family, processor_args, monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 1)
    engine = create_engine(family, **processor_args)
    if family not in WITHOUT_GEOMETRY:
        disable_vision_attention(engine.model)
    blank, *drawn = extract_features(engine, map(draw_square, [None, *POINTS]))
    examples = [ReadoutExample(features, "squares", 1, [point]) for features, point in zip(drawn, POINTS, strict=True)]
    for example in examples:
        for grid, blank_grid in zip(example.features.grids, blank.grids, strict=True):
            change, density = (grid.states - blank_grid.states).float().norm(dim=-1), render_density(grid, example)
            assert change.max() > 0
            assert (density is None) == (family in WITHOUT_GEOMETRY)
            if density is not None:
                changed_cells, true_cell = (change > 0.5 * change.max()).nonzero(), (density == density.max()).nonzero()
                assert (changed_cells.float().mean(dim=0) - true_cell[0]).abs().max() <= 1
    assert fit_readout(examples).predict_count(drawn[0], "squares") == 1


def test_tiles_form_one_grid():
    [tiled] = extract_features(create_engine(), [draw_square()])
    [untiled] = extract_features(create_engine(do_image_splitting=False), [draw_square()])
    joined, thumbnail = tiled.grids
    assert [grid.states.shape for grid in untiled.grids] == [thumbnail.states.shape]
    assert joined.states.numel() > thumbnail.states.numel()
    assert joined.box == thumbnail.box == (0, 0, 1, 1)


def test_large_grid_is_pooled(monkeypatch):
    engine = create_engine("qwen2_vl")
    [full] = extract_features(engine, [draw_square(POINTS[0])])
    rows, columns, width = full.grids[0].states.shape
    monkeypatch.setattr("eval.readout.features.MAX_GRID_CELLS", rows * columns // 4)
    [pooled] = extract_features(engine, [draw_square(POINTS[0])])
    expected = full.grids[0].states.float().view(rows // 2, 2, columns // 2, 2, width).mean(dim=(1, 3))
    torch.testing.assert_close(pooled.grids[0].states.float(), expected, atol=5e-3, rtol=0)


def test_collected_features_equal_extracted():
    engine = create_engine()
    images = [encode_image(create_image(size, seed)) for seed, size in enumerate([(170, 90), (60, 150), (64, 64)])]
    collected = collect_features(engine, images, with_image_tokens=True)
    for actual, expected in zip(collected, extract_features(engine, images), strict=True):
        assert (actual.width, actual.height) == (expected.width, expected.height)
        for actual_grid, expected_grid in zip(actual.grids, expected.grids, strict=True):
            np.testing.assert_array_equal(actual_grid.states, expected_grid.states)
    assert len({grid.states.untyped_storage().data_ptr() for image in collected for grid in image.grids}) == 1
    assert collect_features(engine, []) == []


def test_non_finite_states_are_rejected():
    engine = create_engine()
    engine.model.model.vision_model.embeddings.patch_embedding.weight.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        list(extract_features(engine, [draw_square()]))
