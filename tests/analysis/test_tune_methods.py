"""Tuning into a directory: the split, the selection by cross-validation, the time limit, the report and the files."""

import json
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from dataset_builder import Design, build_dataset
from dataset_builder.configs import CONFIGS
from eval import tune
from eval.analysis.tune import api, baselines, pipeline, trainer
from eval.analysis.tune.comparison import build_comparison_table, compute_selection_error, describe_comparison
from eval.analysis.tune.context import TrainingConfig, TuningOptions
from eval.analysis.tune.data import LabelCount, build_held_out_images
from eval.analysis.tune.methods import METHODS, Fit, Method
from eval.analysis.tune.report import build_reply_record
from eval.analysis.tune.result import Tuning
from eval.analysis.tune.side_effects import build_transfer_images
from eval.analysis.tune.time_budget import TimeBudget
from eval.config import Settings
from eval.engine import EngineFactory
from eval.interventions.tuning import METHOD_FILES, open_tuning
from tests.helpers.tuning_runs import SMALL_IMAGES, create_photograph, write_dot_dataset
from vlm_count.errors import UserError

QUICK_OPTIONS = {"max_new_tokens": 2, "processor_args": SMALL_IMAGES}
QUICK_ARGUMENTS = ["--max-new-tokens=2", f"--processor-arg=size={json.dumps(SMALL_IMAGES['size'])}"]
BEST_TEMPLATE = "How many {label} can you see? Answer the count within curly brackets."


@pytest.fixture(scope="module")
def dots(tmp_path_factory):
    return write_dot_dataset(tmp_path_factory.mktemp("data") / "dots", 30, ["red", "blue"])


def load_data(method="auto", test_limit=None, **options):
    tuning_options = TuningOptions(method, TrainingConfig(1, 0, "text"), test_limit=test_limit)
    policy = api._create_split_policy(tuning_options, is_gains_file=False)
    return api.load_tuning_data(Settings(model="unused", **options), policy)


def get_ids(examples):
    return {image.id for image in build_held_out_images(examples)}


def build_replies(images, run, compute_prediction):
    return pd.DataFrame(
        build_reply_record(image, question, run, "", compute_prediction(image, question))
        for image in images
        for question in image.questions
    )


def create_fake_method(name, train_offset, test_offset, calls):
    """Return a method whose counts are off by `train_offset` on held-out folds, and by `test_offset` on the test."""

    class FakeMethod(Method):
        uses_gradients = name != "readout"

        def fit_examples(self, examples, max_seconds):
            test_ids = get_ids(self.context.data.test_examples)

            def predict_counts(images):
                calls.append((name, get_ids(examples), {image.id for image in images}, max_seconds))
                offset = test_offset if images[0].id in test_ids else train_offset
                return build_replies(images, name, lambda _, question: question.truth + offset)

            def save_files(directory):
                for file_name in METHOD_FILES[name]:
                    (directory / file_name).write_text("{}")

            return Fit(predict_counts, save_files)

    return FakeMethod


@pytest.fixture
def fake_fits(monkeypatch):
    """LoRA wins the cross-validation, and the gains win the test. The plain model is right only under one prompt."""
    calls = []
    for name, offsets in {"readout": (2, 2), "lora": (0, 1), "gains": (3, 0)}.items():
        monkeypatch.setitem(METHODS, name, create_fake_method(name, *offsets, calls))

    def generate_replies(engine, images, runs, cache_directory):
        return build_replies(images, "", lambda _, question: question.truth + 9 * ("you see" not in question.text))

    for module in (baselines, pipeline):
        monkeypatch.setattr(module, "generate_transfer_replies", generate_replies)
    engine = SimpleNamespace(model=torch.nn.Linear(2, 2))
    monkeypatch.setattr(EngineFactory, "create_engine", lambda _: engine)
    monkeypatch.setattr(api.TuningContext, "reply_forms", SimpleNamespace(describe_templates=str))
    monkeypatch.setattr(pipeline.TuningPipeline, "_measure_reply_seconds", lambda _: 1.0)
    monkeypatch.setattr(Tuning, "figures", lambda _: {})
    return calls


def test_thirty_images_give_ten_test_groups(dots):
    data = load_data(dataset=str(dots))
    assert (len(data.examples), len(data.test_examples)) == (20, 10)
    assert not get_ids(data.examples) & get_ids(data.test_examples)
    assert {len(example.annotations) for example in data.examples} == {2}
    limited = load_data(dataset=str(dots), limit=12, test_limit=3)
    assert (len(limited.examples), len(limited.test_examples)) == (12, 3)


@pytest.mark.parametrize(("image_count", "expected"), [(20, 30), (64, 32), (512, 150)])
def test_default_test_limit(image_count, expected):
    assert api.SplitPolicy(test_limit=None).get_test_limit(image_count) == expected


def test_test_split_is_limited_to_trained_labels(tmp_path):
    dataset = write_dot_dataset(tmp_path / "dots", 10, ["red", "blue"])
    table = pd.read_csv(dataset / "metadata.csv")
    table.assign(split=["train"] * 16 + ["test"] * 4).to_csv(dataset / "metadata.csv", index=False)
    data = load_data(dataset=str(dataset), filters=["label=red dots"])
    assert [list(example.counts.values()) for example in data.test_examples] == [[9], [10]]


def write_pet_annotations(directory, **image_fields):
    """Image i has a cat if i is even, and otherwise a dog. Image 0 also has a crowd of dogs."""
    directory.mkdir()
    images, boxes = [], [{"image_id": 0, "category_id": 1, "iscrowd": 1}]
    for index in range(30):
        create_photograph(index).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", **image_fields})
        boxes.append({"image_id": index, "category_id": index % 2, "bbox": [5, 5, 9, 9]})
    categories = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    (directory / "a.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return str(directory)


def test_absent_class_has_a_count_of_zero(tmp_path):
    data = load_data(dataset=write_pet_annotations(tmp_path / "pets"), class_names={"dog": "puppies"})
    for example in [*data.examples, *data.test_examples]:
        index = int(example.image().stem)
        expected = {"cat": 1 - index % 2, "puppies": index % 2} if index else {"cat": 1}
        assert {annotation.label: annotation.count for annotation in example.annotations} == expected
        assert {data.labels[question]: count for question, count in example.counts.items()} == expected


def test_unchecked_class_has_no_count(tmp_path):
    data = load_data(dataset=write_pet_annotations(tmp_path / "lvis", neg_category_ids=[]))
    assert {annotation.count for example in data.examples for annotation in example.annotations} == {1}


def test_near_duplicates_share_a_fold(tmp_path):
    dataset = write_dot_dataset(tmp_path / "dots", 10, ["red"])
    table = pd.read_csv(dataset / "metadata.csv").assign(split=["train"] * 9 + ["test"])
    copies = table[:9].assign(file_name=lambda rows: rows["file_name"] + ".jpg")
    for seed, name in enumerate(table["file_name"][:9]):
        for path in (dataset / name, dataset / f"{name}.jpg"):
            create_photograph(seed).save(path, quality=90)
    pd.concat([table, copies]).to_csv(dataset / "metadata.csv", index=False)
    for folds in pipeline.split_folds(load_data(dataset=str(dataset))):
        train_counts, held_out_counts = ({example.annotations[0].count for example in fold} for fold in folds)
        assert held_out_counts
        assert not train_counts & held_out_counts


def test_constant_is_fitted_by_label_on_training_images(dots):
    data = load_data(dataset=str(dots))
    [first] = [example for example in data.examples if example.annotations[1].count == 2][:1]
    images, examples = build_held_out_images(data.test_examples), [first] * baselines.MIN_COUNTS_FOR_CONSTANT
    replies = baselines.predict_constant(examples, images, data.labels)
    assert set(zip(replies["question"], replies["prediction"], strict=True)) == set(first.counts.items())
    assert baselines.predict_constant(examples[1:], images, data.labels)["prediction"].nunique() == 1


def test_each_metric_is_compared_with_its_own_best_constant(dots):
    data = load_data(dataset=str(dots))
    question, label = next(iter(data.labels.items()))
    examples = [
        replace(
            data.examples[0], layout_id=str(index), counts={question: count}, annotations=(LabelCount(label, count),)
        )
        for index, count in enumerate([1] * 4 + [8] * 12)
    ]
    constant = baselines.predict_constant(examples, build_held_out_images(examples), data.labels)
    runs = [constant.filter(regex="^(?!.*_prediction)").assign(run=run, prediction=7) for run in ("plain", "readout")]
    comparison = build_comparison_table(pd.concat([constant, *runs], ignore_index=True), "readout", {}, ["readout"])
    scores = comparison.query("run == 'constant'").set_index("metric")["value"]
    # Always 1 is best on MRCE, and always 8 on the others. Always 7 beats the former on the capped MRCE.
    assert list(scores[["mrce", "capped_mrce", "mae"]]) == pytest.approx([0.75 * 7 / 8, 0.25, 0.25 * 7])
    assert describe_comparison(comparison, "readout", [])[-1].startswith("Nothing is shown to beat the constant guess")


def test_grid_test_questions_do_not_reveal_training_counts():
    data = load_data("lora", limit=100)
    trained = {(example.condition, *example.counts.items()) for example in data.examples}
    assert sum((example.condition, *example.counts.items()) in trained for example in data.test_examples) <= 2


def test_selection_error_includes_zero_counts_and_missing_answers():
    replies = pd.DataFrame({"truth": [0, 4, 4], "prediction": [2, 3, math.nan]})
    assert compute_selection_error(replies) == pytest.approx((2 + 0.25 + 1) / 3)


@pytest.mark.parametrize(("offset", "expected"), [(0, False), (50, True)])
def test_findings_say_if_nothing_beats_constant(offset, expected):
    counts = pd.DataFrame({"set": "test", "layout_id": range(20), "truth": range(10, 30)})
    predictions = {"constant": 10, "plain": 90, "readout": counts["truth"] + offset}
    replies = pd.concat(counts.assign(run=run, prediction=values) for run, values in predictions.items())
    findings = describe_comparison(build_comparison_table(replies, "readout", {}, ["readout"]), "readout", [])
    assert findings[-1].startswith("Nothing is shown to beat the constant guess") == expected


def test_auto_selects_without_test_images(checkpoint, dots, tmp_path, fake_fits):
    tuning = tune(checkpoint, out=tmp_path / "auto", dataset=dots, method="auto", **QUICK_OPTIONS)
    stored, scores = open_tuning(tmp_path / "auto"), tuning.tables["comparison"].query("metric == 'mae'")
    assert (tuning.method, stored.method) == ("lora", "lora")
    assert not (tmp_path / "auto" / "gains.safetensors").exists()
    assert list(scores["run"]) == ["constant", "plain", "best prompt", "readout", "lora", "gains"]
    assert list(scores["value"])[1:] == [9, 0, 2, 1, 0]
    assert (
        tuning.tables["comparison"].query("metric == 'capped_mrce'")[["value_low", "value_high"]].notna().all(axis=None)
    )
    assert all(not train_ids & predicted_ids for _, train_ids, predicted_ids, _ in fake_fits)
    assert stored.manifest.held_out["red dots"] == [(count, count) for _, count in stored.manifest.held_out["red dots"]]
    assert len(stored.manifest.held_out["red dots"]) == 20
    assert list(tuning.tables["learning_curve"].query("run == 'lora'")["images"]) == [5, 10, 20]
    assert repr(BEST_TEMPLATE) in str(tuning)
    fit_seconds = {name: seconds for name, train_ids, _, seconds in fake_fits if len(train_ids) == 20}
    assert 60 < fit_seconds["lora"] < 30 * 60 / 10


def test_auto_reports_skipped_stages(checkpoint, dots, tmp_path, fake_fits):
    tuning = tune(checkpoint, out=tmp_path / "auto", dataset=dots, method="auto", time_limit=1, **QUICK_OPTIONS)
    skipped = [finding.partition(" for lack of time")[0] for finding in tuning.findings if "lack of time" in finding]
    assert skipped == ["Skipped the prompt search", "Skipped lora", "Skipped gains"]
    assert (tuning.method, {call[0] for call in fake_fits}) == ("readout", {"readout"})


def test_time_decisions_survive_restart(tmp_path):
    expected = TimeBudget(1, time.monotonic() - 50, tmp_path).explain_skip("lora", 30)
    assert expected.startswith("Skipped lora for lack of time: it needs about 0.5 minutes, and 0.2 remained.")
    assert TimeBudget(1, time.monotonic(), tmp_path).explain_skip("lora", 30) == expected


def test_fit_stops_at_time_limit(tmp_path, monkeypatch):
    loss = SimpleNamespace(
        learning_rates=[0.1],
        init_parameters=lambda: {"x": torch.zeros(1)},
        iter_losses=lambda parameters, examples: [(parameters["x"] - 5) ** 2],
    )
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=iter(range(100)).__next__))
    result = trainer.train_best_learning_rate("x", loss, trainer.Schedule([0], [], 100, 0, max_seconds=3), tmp_path)
    assert (list(result.validation_losses), result.seconds) == ([0, 3], 3)
    assert float(result.parameters["x"]) == pytest.approx(0.1 + 0.07 + 0.04, abs=0.001)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "auto", "time_limit": 0}, "time_limit must be between 0.01 and 100000, got 0"),
        ({"method": "auto", "time_limit": math.nan}, "time_limit must be between"),
        ({"test_limit": 0}, "test_limit must be between 1 and"),
        ({"side_effects": True}, "do not apply to readout"),
        ({"config": "main,all"}, "one config or on a list"),
        ({}, "holds files that no tuning wrote"),
    ],
)
def test_invalid_options_preserve_directory(options, cause, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=cause):
        tune("unused", out=tmp_path, **{"method": "readout"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_dataset_without_test_images_is_rejected(checkpoint, tmp_path):
    with pytest.raises(UserError, match="No image of dots is left for the test"):
        tune(checkpoint, out=tmp_path / "out", dataset=write_dot_dataset(tmp_path / "dots", 8, ["red"]), method="lora")


@pytest.mark.slow
def test_readout_command_writes_and_pushes_tuning(checkpoint, dots, tmp_path, command, hub, monkeypatch):
    monkeypatch.setattr("eval.readout.fit.STEPS_PER_ROOT_IMAGE", 2)
    out = tmp_path / "head.safetensors"
    arguments = ["tune", "--model", checkpoint, "--dataset", dots, "--out", out, "--test-limit=8", *QUICK_ARGUMENTS]
    code, printed, _ = command(*arguments, "--method=readout", "--limit=12", "--push-to-hub=ada/dots")
    manifest, replies = open_tuning("ada/dots").manifest, pd.read_csv(out / "report" / "replies.csv")
    assert code == 0
    assert printed.startswith("Tuned on 12 images of dots")
    assert "| readout [trained] * |" in printed
    assert "It is not the model's own reply." in printed
    assert "drawn shapes" not in printed
    assert (out / "report" / "learning_curve.pdf").is_file()
    assert {label: len(pairs) for label, pairs in manifest.held_out.items()} == {"red dots": 12, "blue dots": 12}
    means = replies[replies["run"] == "readout"].groupby("question")["prediction"].mean()
    assert means[manifest.labels["red dots"]] > means[manifest.labels["blue dots"]] + 3
    code, _, error = command(*arguments, "--method=gains")
    assert (code, "must be a file" in error) == (1, True)
    code, _, error = command(*arguments, "--method=readout", "--limit=13")
    assert (code, "holds another tuning" in error) == (1, True)


@pytest.fixture(scope="module")
def mixture_directory(tmp_path_factory):
    """A working directory whose default dataset has two layouts of `binding` and of `scenes`."""
    directory = tmp_path_factory.mktemp("mixture")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for config in ("binding", "scenes"):
            patch.setitem(CONFIGS, config, replace(CONFIGS[config], layouts={3: 1, 4: 1}))
        yield directory


@pytest.mark.slow
def test_mixture_has_distractors_and_zero_counts(mixture_directory):
    data = load_data("lora", test_limit=1, config="main,binding,scenes", limit=45)
    counts = [count for example in data.examples for count in example.counts.values()]
    assert sum(example.condition is not None for example in data.examples) == 15
    assert 0 in counts
    assert max(len(example.counts) for example in data.examples) > 1  # several kinds of object in one image
    assert not {example.layout_id for example in data.examples} & {example.layout_id for example in data.test_examples}


def test_empty_scene_is_excluded_from_training(tmp_path):
    design = Design(name="sparse", counts="0-1", layouts_per_count=1, factors={"object_color": ["red"]})
    build_dataset(tmp_path, design=design, splits=["train", "test"], workers=1)
    data = load_data("lora", dataset=str(tmp_path))
    assert {count for example in data.examples for count in example.counts.values()} == {1}
    assert {count for example in data.test_examples for count in example.counts.values()} == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(("method", "controls"), [("gains", ["question control"]), ("lora", [])])
def test_mixture_is_tested_by_config(method, controls, checkpoint, mixture_directory, evaluate, monkeypatch):
    monkeypatch.setattr(trainer, "TRAIN_BATCH_SIZE", 2)
    monkeypatch.setattr("eval.analysis.tune.data.MIN_LAYOUT_COUNT", 4)
    monkeypatch.setattr(Tuning, "figures", lambda _: {})
    monkeypatch.setattr(api, "build_transfer_images", lambda coverage: build_transfer_images(coverage)[:1])
    options = {"config": "main,binding,scenes", "limit": 6, "test_limit": 1, "steps": 1, "learning_curve": False}
    tuning = tune(checkpoint, out=method, method=method, **options, **QUICK_OPTIONS)
    replies = tuning.tables["replies"]
    assert list(replies["set"].unique()) == [f"test split of {config}" for config in ("main", "binding", "scenes")]
    assert list(replies["run"].unique()) == ["constant", "plain", method, *controls]
    assert set(tuning.tables["transfer"]["run"]) == {"plain", "tuned", *controls}
    assert open_tuning(tuning).method == method
    runs = evaluate(tuned=tuning, controls=bool(controls), limit=1, run_broken=True)
    assert [stored.run.role for stored in runs] == ["baseline", "reweighting", *["control"] * len(controls)]
