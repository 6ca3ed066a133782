"""What `tune` teaches, what it reports as held out, and which data, weights and settings it rejects."""

import io
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw

from benchmarks.tuning import create_dummy_header
from dataset_builder.build import build_dataset
from dataset_builder.conditions import CONDITIONS
from dataset_builder.configs import CONFIGS
from dataset_builder.questions import build_prompt_levels
from eval import tune
from eval.analysis.common import compute_cache_key
from eval.analysis.tune import api
from eval.analysis.tune import data as transfer_sets
from eval.analysis.tune.custom_data import SplitPolicy
from eval.analysis.tune.data import TuningExample, build_grid_examples, create_image_loader
from eval.analysis.tune.report import build_findings, build_transfer_table
from eval.analysis.tune.result import Tuning
from eval.analysis.tune.side_effects import PARAPHRASE, Coverage, build_transfer_images, exclude_trained_images
from eval.analysis.tune.targets import ReplyTemplate, TargetTrie, extract_template, read_reply_forms
from eval.config import PromptSettings, Settings
from eval.data.loader import load_samples
from eval.data.near_duplicates import ImageSignature, find_duplicates, select_distinctive_hashes
from eval.engine import EngineFactory, StopCriteria
from eval.interventions.gains import GainsFile, TunedStep
from eval.interventions.provenance import (
    CHECKSUMS,
    SAMPLES,
    compute_weight_checksums,
    get_processor_settings,
    sample_weights,
)
from eval.models.processor import PromptProcessor
from tests.helpers.engine import create_test_engine
from tests.helpers.synthetic_model import COUNT_IN_SENTENCE, REPEATED_COUNT, build_sentence_model
from tests.helpers.tiny_models import create_tiny_model
from tests.helpers.tuning_runs import SMALL_IMAGES, create_photograph
from vlm_count.errors import UserError

FORMAT_1_GAINS = Path(__file__).parents[1] / "stored" / "gains-1" / "gains.safetensors"
QUICK_OPTIONS = {"steps": 1, "max_new_tokens": 3, "processor_args": SMALL_IMAGES}
QUESTION = "How many circles are there?"

pytestmark = pytest.mark.slow


def draw_dots(count, background=None, radius=4):
    """Draw `count` dots. The image for `count` contains all dots of the image for `count - 1`."""
    image = background or Image.new("RGB", (192, 192), "white")
    for center in np.random.default_rng(0).integers(10, 182, size=(60, 2))[:count]:
        ImageDraw.Draw(image).circle(center.tolist(), radius, "black")
    return image


def compute_signature(image, image_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return ImageSignature.from_stored(buffer.getvalue())


def write_dataset(directory, image_count, **columns):
    directory.mkdir(exist_ok=True)
    names = [f"scene{index // 2}_{index}.png" for index in range(image_count)]
    for seed, name in enumerate(names):
        create_photograph(seed).save(directory / name)
    table = pd.DataFrame({"file_name": names, "count": range(1, image_count + 1)} | columns)
    table.to_csv(directory / "metadata.csv", index=False)
    return table


def load_tuning_data(dataset, **options):
    return api.load_tuning_data(Settings(model="unused", dataset=str(dataset), **options), SplitPolicy())


def get_questions(images, set_name):
    return [(image, question) for image in images for question in image.questions if question.set_name == set_name]


@pytest.fixture
def two_built_in_images(monkeypatch):
    monkeypatch.setattr(api, "build_transfer_images", lambda coverage: build_transfer_images(coverage)[:2])
    monkeypatch.setattr(Tuning, "figures", lambda self: {})  # test_tune.py covers them


def test_changed_test_questions_invalidate_cache(checkpoint, tmp_path, two_built_in_images):
    dataset = tmp_path / "photos"
    table = write_dataset(dataset, 10, label="cats", split=["train"] * 8 + ["test"] * 2)
    tune(checkpoint, out=tmp_path / "resumed.safetensors", dataset=dataset, **QUICK_OPTIONS)
    test_rows = table[table["split"] == "test"]
    changed = pd.concat([table[:8], test_rows.assign(label="dogs"), test_rows.assign(label="red birds", count=4)])
    changed.to_csv(dataset / "metadata.csv", index=False)
    resumed, fresh = (
        tune(checkpoint, out=tmp_path / f"{name}.safetensors", dataset=dataset, **QUICK_OPTIONS)
        for name in ("resumed", "fresh")
    )
    assert resumed.findings[0].startswith("Your test split (4 questions)")
    pd.testing.assert_frame_equal(resumed.tables["replies"], fresh.tables["replies"])


def test_dataset_without_test_split_holds_out_groups(checkpoint, tmp_path, two_built_in_images):
    dataset = tmp_path / "photos"
    write_dataset(dataset, 20, label="RBC")
    options = {"group_pattern": r"(.+)_[0-9]+", "class_names": {"RBC": "red blood cells"}}
    result = tune(checkpoint, out=tmp_path / "gains.safetensors", dataset=dataset, **options, **QUICK_OPTIONS)
    replies = result.tables["replies"]
    custom_replies = replies[replies["set"] == "your held-out images"]
    assert result.trained_on.startswith("16 images of photos")
    assert result.findings[0].startswith("Your held-out images (4 questions)")
    assert custom_replies["layout_id"].nunique() == 2
    assert custom_replies["question"].str.contains("red blood cells").all()
    assert replies["set"].drop(custom_replies.index).str.endswith("(drawn shapes)").all()
    assert "not images of your dataset" in str(result)

    step, row_settings = TunedStep.from_path(result.file), Settings(model="unused", dataset=str(dataset), **options)
    samples = load_samples(row_settings)
    is_held_out = samples.rows["layout_id"].isin(custom_replies["layout_id"])
    step.provenance.check_disjoint(samples.select_rows(is_held_out))
    trained_indices = samples.rows.index[~is_held_out]
    trained_name = pd.read_csv(dataset / "metadata.csv")["file_name"][trained_indices[0]]
    for name, image, cause in (
        ("copy_0.jpg", Image.open(dataset / trained_name), "1 evaluation images are re-encoded copies"),
        (trained_name, create_photograph(99), "1 evaluation groups"),
    ):
        image.save(dataset / name)
        (dataset / "metadata.csv").write_text(f"file_name,count,label\n{name},1,RBC\n")
        with pytest.raises(UserError, match=cause):
            step.provenance.check_disjoint(load_samples(row_settings))


def test_small_test_set_leads_with_capped_mrce():
    replies = pd.DataFrame(
        {"set": transfer_sets.CUSTOM_TEST, "run": run, "layout_id": index, "truth": count, "prediction": factor * count}
        for run, factor in {"plain": 4, "tuned": 1, "question": 1, "output": 1}.items()
        for index, count in enumerate([1, 2, 2, 3, 5, 5, 5, 8, 13, 21, 34, 34])
    )
    transfer = build_transfer_table(replies)
    pruning = pd.DataFrame({"kept": ["top", "random"], "heads": 1, "share_low": 0.0})
    report = str(Tuning(Path(), "photos", build_findings(transfer, pruning, 16), {"transfer": transfer}, ""))
    assert "Your test split (12 questions): capped MRCE goes from 1.00" in report
    assert report.index("capped_mrce") < report.index("mrce ¶") < report.index("¶ Too few images")


def test_report_notes_missing_custom_test_set(checkpoint, tmp_path, two_built_in_images):
    write_dataset(tmp_path / "photos", 8)
    result = tune(checkpoint, out=tmp_path / "gains.safetensors", dataset=tmp_path / "photos", **QUICK_OPTIONS)
    assert result.findings[0].startswith("No image of your dataset was left for a test")
    assert "new layouts" not in str(result).lower()


@pytest.mark.parametrize("create_image", [create_photograph, lambda seed: draw_dots(seed + 1)], ids=["photo", "dots"])
def test_reencoded_test_split_is_rejected(create_image, tmp_path):
    for split, suffix in (("train", "png"), ("test", "jpg")):
        (tmp_path / split).mkdir()
        names = [f"{index}.{suffix}" for index in range(8)]
        for seed, name in enumerate(names):
            create_image(seed).save(tmp_path / split / name)
        pd.DataFrame({"file_name": names, "count": range(1, 9)}).to_csv(tmp_path / split / "metadata.csv", index=False)
    with pytest.raises(UserError, match=r"8 images in the test split of .* are copies of training images"):
        load_tuning_data(tmp_path)


def test_overlapping_groups_are_rejected(tmp_path):
    write_dataset(tmp_path, 10, split=["train"] * 8 + ["test"] * 2, layout_id=[*"abcdefgh", "c", "z"])
    with pytest.raises(UserError, match=r"1 groups .* such as 'c'"):
        load_tuning_data(tmp_path)


def test_overlapping_groups_are_excluded_from_training(tmp_path):
    write_dataset(tmp_path, 11, split=["train"] * 9 + ["test"] * 2, layout_id=[*"abcdefghi", "c", "z"])
    assert {example.layout_id for example in load_tuning_data(tmp_path).examples} == set("abdefghi")


def test_duplicates_are_excluded_from_holdout(tmp_path):
    table = write_dataset(tmp_path, 10)
    for quality, name in enumerate(table["file_name"], start=80):
        create_photograph(0).save(tmp_path / name, "JPEG", quality=quality)
    data = load_tuning_data(tmp_path)
    assert (len(data.examples), data.test_examples) == (8, [])


@pytest.mark.parametrize("has_photo_background", [False, True])
def test_one_object_difference_is_not_duplicate(has_photo_background):
    images = [draw_dots(count, create_photograph(0) if has_photo_background else None, 2) for count in range(30, 50)]
    signatures = list(map(compute_signature, images))
    assert not list(find_duplicates(signatures[::2], signatures[1::2]))
    assert not select_distinctive_hashes(signatures[::2], signatures[1::2])


def test_resized_jpeg_is_duplicate():
    originals = [compute_signature(create_photograph(seed)) for seed in range(3)]
    copy = compute_signature(create_photograph(1).resize((150, 150)), "JPEG")
    assert list(find_duplicates([copy], originals)) == [(0, 1)]
    assert len(select_distinctive_hashes(originals, [copy])) == 3


def test_default_coverage_matches_default_training_set():
    derived = build_transfer_images(Coverage.from_examples(build_grid_examples(512, None), None))
    assert compute_cache_key(derived[1::2]) == compute_cache_key(build_transfer_images()[1::2])
    assert len(get_questions(derived, transfer_sets.NEW_CONDITIONS)) == 25


def test_held_out_sets_follow_training_rows(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "main", replace(CONFIGS["main"], layouts={1: 1, 2: 1}))
    build_dataset(tmp_path, "main", workers=1, splits="train")
    full_coverage = Coverage.from_examples(load_tuning_data(tmp_path).examples, None)
    assert (full_coverage.conditions, full_coverage.prompt_levels) == (CONDITIONS, ["P1", "P2", "P3", "P4", "P5"])
    images = build_transfer_images(full_coverage)
    assert not get_questions(images, transfer_sets.NEW_CONDITIONS)
    assert {question.text for _, question in get_questions(images, transfer_sets.NEW_PROMPTS)} == {PARAPHRASE}
    new_layouts = get_questions(images, transfer_sets.NEW_LAYOUTS)
    assert {question.truth for _, question in new_layouts} == {1, 2}
    assert len({image.layout_id for image, _ in new_layouts}) == 25
    assert min(question.truth for _, question in get_questions(images, transfer_sets.NEW_COUNTS)) == 3

    examples = load_tuning_data(tmp_path, filters=["factor=object_color", "level=red", "prompt_level=P5"]).examples
    images = build_transfer_images(Coverage.from_examples(examples, None))
    assert {question.text for _, question in get_questions(images, transfer_sets.NEW_LAYOUTS)} == {
        build_prompt_levels(examples[0].condition)["P5"]
    }
    for set_name in (transfer_sets.NEW_CONDITIONS, transfer_sets.NEW_PROMPTS):
        assert not any("solid red" in question.text for _, question in get_questions(images, set_name))


def test_trained_built_in_images_are_excluded():
    first, second = build_transfer_images()[:2]
    assert exclude_trained_images([first, second], [TuningExample("id", first.layout_id, first.image, {})]) == [second]


def test_config_selects_training_rows(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "binding", replace(CONFIGS["binding"], layouts={2: 1}))
    monkeypatch.chdir(tmp_path)
    data = api.load_tuning_data(Settings(model="unused", config="binding", limit=4), SplitPolicy())
    assert data.description == "vlm-count (binding)"
    assert {example.layout_id for example in data.examples} == {"train-n02-0"}
    assert not Coverage.from_examples(data.examples, None).is_grid


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("{12}", "{N}"),
        (" 12.", " N."),
        ("The image contains {12} distinct objects.", "The image contains {N}…"),
        ("There are 12 circles. {12}", "There are N circles…"),
        ("There are twelve circles.", "There are N circles…"),
        ("I cannot tell.", "None"),
    ],
)
def test_template_slot_is_first_mention(reply, expected):
    model, processor = create_tiny_model("qwen2_5_vl")
    stop_criteria = StopCriteria(model, processor.tokenizer, None)
    template = extract_template(
        processor.tokenizer.encode(reply, add_special_tokens=False), False, QUESTION, stop_criteria
    )
    assert str(template) == expected
    if template:
        assert stop_criteria.decode_tokens(list(template.tokenize_count(7, stop_criteria))) == expected.replace(
            "N", "7"
        ).removesuffix("…")


def create_circle_examples(counts):
    scenes = [
        CONDITIONS[0].build_scene([(40 + 45 * index, 40 + 40 * index) for index in range(count)]) for count in counts
    ]
    return [
        TuningExample(str(len(scene.items)), "layout", create_image_loader(scene), {QUESTION: len(scene.items)})
        for scene in scenes
    ]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(COUNT_IN_SENTENCE, "The image contains {N}…"), (REPEATED_COUNT, "There are N circles…")],
)
def test_sentence_model_template_is_extracted(reply, expected, tmp_path):
    engine = create_test_engine(*build_sentence_model(reply), max_new_tokens=16)
    examples = create_circle_examples([3, 10])
    forms = read_reply_forms(engine, examples, tmp_path)
    assert {str(forms.get_template(example, QUESTION)) for example in examples} == {expected}


def test_tuning_preserves_sentence_replies(tmp_path, two_built_in_images):
    result = tune(*build_sentence_model(), out=tmp_path / "gains.safetensors", limit=8, steps=2, max_new_tokens=16)
    replies = result.tables["replies"].query("set == 'new layouts'")
    assert "most often 'There are N circles…'" in str(result)
    assert replies["reply"].str.fullmatch(r"There are (\d+) circles\. \{\1\}").all()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("<think>I see N.</think>{N}", "opens a thought"), ("Looking at all 4 corners, the total is {N}", "first number")],
)
def test_variable_answer_position_is_rejected(reply, cause, tmp_path):
    engine = create_test_engine(*build_sentence_model(reply), max_new_tokens=16)
    with pytest.raises(UserError, match=cause):
        read_reply_forms(engine, create_circle_examples([3, 10]), tmp_path)


def test_uncertain_phrasing_is_not_counting_error():
    model, processor = create_tiny_model("qwen2_5_vl")
    stop_criteria, template = (
        StopCriteria(model, processor.tokenizer, None),
        ReplyTemplate("The image contains {", "}", False),
    )
    tree, reply = TargetTrie.from_count(8, template, stop_criteria), template.tokenize_count(8, stop_criteria)
    logits = torch.full((len(tree.tree.paths), len(processor.tokenizer)), -50.0)
    for length, token in enumerate(reply):
        logits[tree.tree.paths.index(reply[:length]), token] = 0
    logits[0, reply[0] + 1] = 0  # the first token now has probability 1/2
    assert tree.compute_loss(logits, sorted(stop_criteria.end_ids)) == pytest.approx(0.1 * np.log(2), abs=1e-5)


def create_step(model, prompt_processor=None):
    settings = prompt_processor and get_processor_settings(prompt_processor)
    header = create_dummy_header(model).model_copy(
        update={"dtype": str(model.dtype).removeprefix("torch."), "processor_settings": settings}
    )
    tensors = {SAMPLES: sample_weights(model), CHECKSUMS: compute_weight_checksums(model)}
    return TunedStep.from_gains_file(GainsFile(Path("gains.safetensors"), header, tensors, ""))


@pytest.mark.parametrize("tuned_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("run_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weight_check_ignores_dtype_but_not_values(tuned_dtype, run_dtype):
    original = create_tiny_model("qwen2_5_vl")[0]
    step, model = create_step(deepcopy(original).to(tuned_dtype)), deepcopy(original).to(run_dtype)
    step.check_weights(model)
    model.lm_head.weight.data[3] *= -1
    with pytest.raises(UserError, match=r"has other weights in .*(lm_head|embed_tokens)"):
        step.check_weights(model)


def test_processor_check_compares_effective_settings():
    model, processor = create_tiny_model("qwen2_5_vl")

    def create_prompt_processor(**processor_args):
        return PromptProcessor(processor, model.config, PromptSettings(processor_args=processor_args))

    for step in (create_step(model, create_prompt_processor(**SMALL_IMAGES)), TunedStep.from_path(FORMAT_1_GAINS)):
        step.provenance.check_processor(create_prompt_processor(**SMALL_IMAGES))
        step.provenance.check_processor(create_prompt_processor(**SMALL_IMAGES, do_normalize=True))  # the default
        with pytest.raises(UserError, match=r"Pass --processor-arg 'size=\{.*3136"):
            step.provenance.check_processor(create_prompt_processor())
        with pytest.raises(UserError, match="do_normalize=true, but do_normalize is now false"):
            step.provenance.check_processor(create_prompt_processor(**SMALL_IMAGES, do_normalize=False))


def test_error_quotes_failed_self_check(checkpoint, tmp_path, monkeypatch):
    engine = SimpleNamespace(cache_mode="image", cache_mode_failures={"prefix": "its logits are off by 3.1%"})
    monkeypatch.setattr(EngineFactory, "create_engine", lambda _: engine)
    with pytest.raises(UserError, match=r"self-check: its logits are off by 3\.1%$"):
        tune(checkpoint, out=tmp_path / "gains.safetensors", limit=8, **QUICK_OPTIONS)
