"""The losses of `tune` equal what a run measures, and its files resume, load and are validated."""

import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

from benchmarks.tuning import create_dummy_header
from eval import evaluate_model, reweighted, reweighting, tune
from eval.analysis.common import load_or_compute
from eval.analysis.tune import loss as losses
from eval.analysis.tune import targets, trainer
from eval.analysis.tune.data import HELD_OUT_CONDITIONS, NEW_CONDITIONS, NEW_PROMPTS, TuningExample, build_grid_examples
from eval.analysis.tune.loss import GainsLoss, OutputLoss, PrefixCache
from eval.analysis.tune.report import build_findings, build_transfer_table
from eval.analysis.tune.side_effects import build_transfer_images
from eval.analysis.tune.targets import ReplyForms, ReplyTemplate, TargetTrie
from eval.analysis.tune.trainer import accumulate_gradients, compute_losses
from eval.engine import LocalEngine
from eval.hooks.points import HookConfig
from eval.hooks.tokens import QUERIES
from eval.interventions.gains import GAINS, GainsFile, TunedStep, get_control_path, read_gains
from eval.interventions.intervention import Intervention
from eval.interventions.provenance import CHECKSUMS, SAMPLES
from tests.helpers.engine import (
    QUESTIONS,
    build_reference_inputs,
    create_image,
    create_jobs,
    create_test_engine,
    encode_image,
    open_image,
    run_engine,
)
from tests.helpers.formulas import compute_formula_logits, scale_weights
from tests.helpers.tiny_models import HEADS, LAYERS, create_tiny_model, save_checkpoint
from tests.helpers.tuning_runs import SMALL_IMAGES, compute_run_losses, iter_run_log_probs
from vlm_count.errors import UserError

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
QUICK_OPTIONS = {"limit": 8, "steps": 4, "max_new_tokens": 3, "processor_args": SMALL_IMAGES}
EXAMPLES = [
    TuningExample(
        str(seed),
        str(seed),
        partial(bytes, encode_image(create_image(size, seed))),
        dict(zip(QUESTIONS, counts, strict=False)),
    )
    for seed, (size, counts) in enumerate([((170, 90), (3, 12)), ((60, 150), (40,))])
]

pytestmark = pytest.mark.slow


def as_intervention(header, tensors):
    return Intervention((TunedStep.from_gains_file(GainsFile(Path("gains.safetensors"), header, tensors, "")),))


def create_random_gains():
    return torch.randn(LAYERS, HEADS, generator=torch.Generator().manual_seed(0))


def create_prefix_cache(engine, directory, queries="reply"):
    return PrefixCache(engine, directory, queries, ReplyForms({}), EXAMPLES)


@pytest.fixture(scope="module")
def engine():
    return create_test_engine(*create_tiny_model("qwen2_5_vl"))


def test_trie_log_probs_equal_run_log_probs(engine, tmp_path):
    prefix_cache, example = create_prefix_cache(engine, tmp_path, "text"), EXAMPLES[-1]
    with engine.enable_gradients(), torch.no_grad():
        [[predictions]] = prefix_cache.iter_predictions([example], HookConfig)
    for prediction, (tree, expected) in zip(predictions, iter_run_log_probs(engine, example, None), strict=True):
        torch.testing.assert_close(
            tree.compute_log_probs(prediction.logits, sorted(engine.stop_criteria.end_ids)), expected, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("truth", "answer", "error"),
    [
        (8, 8, 0),
        (8, 6, 0.25),
        (8, 12, 0.5),
        (8, 60, 1),
        (4, 40, 1),
        (40, 4, 1),
        (40, 50, 0.25),
        (90, 108, 0.2),
        (0, 0, 0),
        (0, 1, 1),
    ],
)
def test_certain_reply_loss_equals_capped_error(truth, answer, error, engine, monkeypatch):
    monkeypatch.setattr(targets, "CROSS_ENTROPY_WEIGHT", 0)
    [end], tree = engine.stop_criteria.end_ids, TargetTrie.from_count(truth, ReplyTemplate(), engine.stop_criteria)
    reply = (*ReplyTemplate().tokenize_count(answer, engine.stop_criteria), end)
    logits = torch.zeros(len(tree.tree.paths), len(engine.stop_criteria.tokenizer))
    for node, path in enumerate(tree.tree.paths):
        if path == reply[: len(path)]:
            logits[node, reply[len(path)]] = 50
    assert tree.compute_loss(logits, [end]) == pytest.approx(error, abs=1e-5)


@pytest.mark.parametrize(("family", "queries"), [("qwen2_5_vl", "reply"), ("gemma3", "text")])
def test_gains_equal_formula(family, queries):
    model, processor = create_tiny_model(family)
    gains = create_random_gains()
    [job] = create_jobs(
        [(170, 90)], QUESTIONS[:2], [as_intervention(create_dummy_header(model, queries), {GAINS: gains})]
    )

    def get_rule(layer):
        return (
            lambda w, image: scale_weights(w, image, torch.where(image, gains[layer, :, None, None].exp(), 1)),
            queries,
            None,
        )

    for request, (_, logits) in run_engine(create_test_engine(model, processor, max_new_tokens=3), [job]).items():
        expected = compute_formula_logits(
            model, processor, open_image(job.image), request.question, logits.argmax(-1)[:-1], get_rule
        )
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=5e-4)


@pytest.mark.parametrize(
    ("family", "queries", "control"),
    [
        ("qwen2_5_vl", "reply", None),
        ("qwen3_vl", "text", None),
        ("gemma3", "reply", "question"),
        ("smolvlm", "reply", None),
        ("gemma4", "text", None),
    ],
)
def test_training_loss_equals_run_loss(family, queries, control, tmp_path):
    engine = create_test_engine(*create_tiny_model(family))
    header, gains = create_dummy_header(engine.model, queries, control), {GAINS: create_random_gains()}
    loss = GainsLoss(create_prefix_cache(engine, tmp_path, queries), header)
    with engine.enable_gradients():
        fitted, baseline = compute_losses(loss, gains, EXAMPLES), compute_losses(loss, loss.init_parameters(), EXAMPLES)
    torch.testing.assert_close(
        fitted, compute_run_losses(engine, EXAMPLES, as_intervention(header, gains)), atol=1e-4, rtol=0
    )
    assert not torch.allclose(fitted, baseline, atol=1e-3)


def test_prefix_cache_round_trips_bfloat16(tmp_path):
    model, processor = create_tiny_model("qwen2_5_vl")
    engine = create_test_engine(model.bfloat16(), processor, share="nothing")
    [job] = create_jobs([(60, 150)], QUESTIONS[:2])
    [expected] = engine.prefill(job, QUERIES.index("text"))
    [arrays] = load_or_compute(tmp_path, "test", [0], lambda _: [(0, losses._serialize_prefixes([expected]))])
    [restored] = losses._deserialize_prefixes(arrays)
    assert restored.questions == expected.questions
    for name in vars(expected).keys() - {"questions"}:
        torch.testing.assert_close(getattr(restored, name), getattr(expected, name), atol=0, rtol=0)


def test_output_refit_loss_equals_run_loss(engine, tmp_path):
    prefix_cache = create_prefix_cache(engine, tmp_path)
    with engine.enable_gradients():
        loss = OutputLoss(prefix_cache, EXAMPLES, [])
    refit = {name: 0.1 * torch.randn_like(value) for name, value in loss.init_parameters().items()}
    applied = as_intervention(create_dummy_header(engine.model, "reply", "output"), loss.export_parameters(refit))
    torch.testing.assert_close(
        compute_losses(loss, refit, EXAMPLES), compute_run_losses(engine, EXAMPLES, applied), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("queries", ["reply", "text"])
def test_gradients_equal_finite_differences(queries, engine, tmp_path):
    loss = GainsLoss(create_prefix_cache(engine, tmp_path, queries), create_dummy_header(engine.model, queries))
    gains, step = create_random_gains().requires_grad_(), 0.02
    with engine.enable_gradients():
        accumulate_gradients(loss, {GAINS: gains}, EXAMPLES)
        sides = [
            [compute_losses(loss, {GAINS: gains + sign * step * one}, EXAMPLES).mean() for sign in (1, -1)]
            for one in torch.eye(gains.numel()).reshape(-1, *gains.shape)
        ]
    expected = torch.tensor([(up - down) / (2 * step) for up, down in sides]).reshape(gains.shape)
    assert expected.abs().max() > 0.005
    torch.testing.assert_close(gains.grad, expected, atol=2e-4, rtol=0.01)
    assert all(weight.grad is None and weight.requires_grad for weight in engine.model.parameters())


def test_held_out_sets_are_disjoint_from_training():
    examples, images = build_grid_examples(256, None), build_transfer_images()
    trained = {question for example in examples for question in example.counts}
    assert not {example.layout_id for example in examples} & {image.layout_id for image in images}
    questions = [question for image in images for question in image.questions]
    assert not trained & {question.text for question in questions if question.set_name == NEW_PROMPTS}

    def get_appearance(example):
        [scene] = example.image.args
        return scene.background, scene.items[0].style if len({item.style for item in scene.items}) == 1 else None

    held_out = {get_appearance(image) for image in images if image.questions[0].set_name == NEW_CONDITIONS}
    assert len(held_out) == len(HELD_OUT_CONDITIONS)
    assert not held_out & {get_appearance(example) for example in examples if max(example.counts.values()) > 1}


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory, small_transfer_set):
    return tune(checkpoint, out=tmp_path_factory.mktemp("My, gains+1") / "Gains.safetensors", **QUICK_OPTIONS)


def test_tune_writes_gains_controls_and_report(tuned):
    assert {path.name for path in tuned.file.parent.iterdir()} == {
        *("Gains.safetensors", "Gains.control-question.safetensors", "Gains.control-output.safetensors", "Gains.report")
    }
    assert {"gains.pdf", "few_heads.pdf", "transfer.csv", "summary.md"} <= {
        path.name for path in tuned.folder.iterdir()
    }
    assert not list(tuned.folder.rglob(losses.PREFILL_STAGE))
    transfer = pd.read_csv(tuned.folder / "transfer.csv")
    assert (transfer["set"].nunique(), set(transfer["run"])) == (6, {"plain", "tuned", "question", "output"})
    assert len(read_gains(tuned.file).header.pictures) == 8


def test_interrupted_tuning_resumes_to_same_bytes(tuned, checkpoint, tmp_path, monkeypatch, command):
    out, calls, prefills, prefill = tmp_path / "gains.safetensors", [], [], LocalEngine.prefill

    def interrupt_twice(*arguments):
        calls.append(1)
        if len(calls) in (4, 9):
            raise KeyboardInterrupt
        accumulate_gradients(*arguments)

    monkeypatch.setattr(trainer, "accumulate_gradients", interrupt_twice)
    monkeypatch.setattr(LocalEngine, "prefill", lambda *arguments: prefills.append(1) or prefill(*arguments))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tune(checkpoint, out=out, **QUICK_OPTIONS)
    size = '--processor-arg=size={"shortest_edge": 3136, "longest_edge": 3136}'
    code, printed, _ = command(
        "tune", "--model", checkpoint, "--out", out, "--limit=8", "--steps=4", "--max-new-tokens=3", size
    )
    assert (code, len(prefills), out.read_bytes()) == (0, 8, tuned.file.read_bytes())
    assert str(tuned) in printed


def test_tuned_run_has_flag_digest_and_controls(tuned, evaluate, tmp_path):
    _, *runs = (
        stored.run
        for stored in evaluate(reweight=f"tuned:file={tuned.file}", controls=True, limit=1, processor_args=SMALL_IMAGES)
    )
    assert [(run.role, run.control_name) for run in runs] == [
        ("reweighting", ""),
        ("control", "question"),
        ("control", "output"),
    ]
    assert runs[0].label.endswith("tuned:file=Gains.safetensors [trained]")
    assert runs[0].control_ids == [run.run_id for run in runs[1:]]
    assert all(run.trained_on.startswith("8 images of the train split") for run in runs)
    assert runs[0].sources == [read_gains(tuned.file).digest]
    copy_without_controls = shutil.copy(tuned.file, tmp_path)
    with pytest.raises(UserError, match=r"no file .*Gains\.control-question"):
        evaluate(reweight=f"tuned:file={copy_without_controls}", controls=True, processor_args=SMALL_IMAGES)


def test_oversized_example_forms_separate_batch(engine, tmp_path, monkeypatch):
    loss = GainsLoss(create_prefix_cache(engine, tmp_path), create_dummy_header(engine.model, "reply"))
    with engine.enable_gradients():
        expected = compute_losses(loss, loss.init_parameters(), EXAMPLES)
        monkeypatch.setattr(losses, "MAX_KEYS_PER_BATCH", 8)
        torch.testing.assert_close(compute_losses(loss, loss.init_parameters(), EXAMPLES), expected)


def test_gains_reject_other_model_but_not_dtype(tuned, evaluate, tmp_path):
    spec = reweighting("tuned", file=tuned.file)
    save_checkpoint(tmp_path / "other", "llava")
    with pytest.raises(UserError, match="another kind or size"):
        evaluate(tmp_path / "other", reweight=spec)
    model, processor = create_tiny_model("qwen2_5_vl", seed=1)
    with pytest.raises(UserError, match="has other weights"):
        evaluate(model, processor=processor, reweight=spec, processor_args=SMALL_IMAGES)
    with pytest.raises(UserError, match="has other weights"), reweighted(model, spec):
        model.generate(**build_reference_inputs(processor, create_image((60, 60)), "?"))
    assert len(evaluate(reweight=spec, dtype="bfloat16", limit=1, processor_args=SMALL_IMAGES)) == 3


def test_gains_reject_other_processor_settings(tuned, evaluate):
    with pytest.raises(UserError, match="was tuned with the processor setting size="):
        evaluate(reweight=f"tuned:file={tuned.file}")


def write_custom_dataset(directory, splits):
    for index in range(len(splits)):
        create_image((56, 56), index).save(directory / f"{index}.png")
    rows = {
        "file_name": [f"{index}.png" for index in range(len(splits))],
        "count": range(1, len(splits) + 1),
        "split": splits,
    }
    pd.DataFrame(rows).to_csv(directory / "metadata.csv", index=False)
    return directory


def test_evaluation_rejects_training_rows(checkpoint, tmp_path, small_transfer_set):
    data = write_custom_dataset(tmp_path, ["train"] * 8 + ["test"] * 2)
    result = tune(checkpoint, out=tmp_path / "out" / "gains.safetensors", dataset=data, **QUICK_OPTIONS | {"steps": 1})
    assert result.findings[0].startswith("Your test split (2 questions)")
    options = {
        "dataset": data,
        "reweight": f"tuned:file={result.file}",
        "max_new_tokens": 2,
        "processor_args": SMALL_IMAGES,
        "output_dir": tmp_path / "out",
    }
    assert len(evaluate_model(checkpoint, split="test", **options)) == 2
    with pytest.raises(UserError, match="8 evaluation images are in the training set"):
        evaluate_model(checkpoint, split="train", **options)
    Image.open(data / "0.png").save(data / "9.png", "JPEG")
    with pytest.raises(UserError, match="1 evaluation images are re-encoded copies"):
        evaluate_model(checkpoint, split="test", **options)
    Image.open(data / "0.png").save(data / "9.png")
    with pytest.raises(UserError, match="in the test split"):
        tune(checkpoint, out=tmp_path / "again.safetensors", dataset=data, **QUICK_OPTIONS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "test"}, "cannot be tuned on it"),
        ({"method": "ridge"}, "method"),
        ({"time_limit": 5}, "--time-limit needs --method auto"),
        ({"method": "readout"}, "is a file"),
        ({"limit": 3}, "at least 8 different layouts"),
        ({"steps": 0}, "steps must be between 1 and 100000, got 0"),
        ({"config": "all"}, "one config"),
        ({"share": "nothing"}, "needs --share prefix"),
        ({"seed": 1}, "holds another tuning"),
    ],
)
def test_invalid_options_preserve_existing_gains(options, cause, tuned, checkpoint):
    before = tuned.file.read_bytes()
    with pytest.raises(UserError, match=cause):
        tune(checkpoint, **{"out": tuned.file} | QUICK_OPTIONS | options)
    assert tuned.file.read_bytes() == before


def test_test_only_dataset_is_rejected(dataset, checkpoint, tmp_path):
    with pytest.raises(UserError, match="kept for testing"):
        tune(checkpoint, out=tmp_path / "gains.safetensors", dataset=dataset)


def test_invalid_gains_file_is_rejected(tuned, checkpoint, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(tuned.file.read_bytes()[:-9])
    for path in (tmp_path / "cut.safetensors", checkpoint / "model.safetensors", checkpoint / "config.json"):
        with pytest.raises(UserError, match="was not written by `tune`"):
            reweighting(f"tuned:file={path}")


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_gains_open(format_version):
    [step] = reweighting(f"tuned:file={STORED_DIRECTORY / f'gains-{format_version}' / 'gains.safetensors'}").steps
    assert step.file.header.format_version == format_version
    assert (step.control_names, step.file.tensors[GAINS].shape) == (("question", "output"), (LAYERS, HEADS))


def test_stored_format_2_gains_keep_their_fingerprints():
    path = STORED_DIRECTORY / "gains-2" / "gains.safetensors"
    gains, *controls = (read_gains(get_control_path(path, control)) for control in (None, "question", "output"))
    assert {control.header.recipe for control in controls} == {gains.header.recipe}
    assert (gains.header.dtype, gains.header.processor_settings["size"]) == ("float32", SMALL_IMAGES["size"])
    assert (len(gains.header.perceptual_hashes), len(gains.header.groups)) == (8, 8)
    assert gains.tensors[CHECKSUMS].shape == (len(gains.tensors[SAMPLES]), 3)


def test_findings_follow_controls():
    def build_reply(run, question):
        if isinstance(question.truth, str):
            return {
                "reply": "3" if run == "tuned" else question.truth.title(),
                "prediction": 3 if run == "tuned" else None,
            }
        exact = question.total_objects or question.truth
        return {"reply": "", "prediction": exact if run in ("tuned", "question") else 2 * question.truth}

    replies = pd.DataFrame(
        {
            "set": question.set_name,
            "run": run,
            "layout_id": image.layout_id,
            **vars(question),
            **build_reply(run, question),
        }
        for run in ("plain", "tuned", "question", "output")
        for image in build_transfer_images()
        for question in image.questions
    )
    pruning = pd.DataFrame({"kept": ["top", "random"], "heads": 2, "share": 0.6, "share_low": 0.4, "share_high": 0.8})
    effect, question, output, *_, binding, not_number, heads = build_findings(
        build_transfer_table(replies), pruning, 16
    )
    assert effect.endswith("which is better.")
    assert "nothing here shows that more attention to the image is what helps" in question
    assert output.endswith("The gains beat this control.")
    assert binding.startswith("Among distractors, 100%")
    assert not_number.startswith("Of the questions about colour and shape, 0%")
    assert heads.startswith("No set of up to 2")

    transfer = build_transfer_table(replies)
    transfer.loc[transfer["run"] == "output", "from_tuned_p"] = 0.03
    assert build_findings(transfer, pruning, 16)[2].endswith("The gains beat this control.")
