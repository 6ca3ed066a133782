"""LoRA trains on the loss that a run measures, and writes an adapter that stock transformers loads."""

import json
from functools import partial

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from eval import tune
from eval.analysis.tune import pipeline, trainer
from eval.analysis.tune.data import TuningExample
from eval.analysis.tune.lora import LoraAdapter, LoraLoss
from eval.analysis.tune.result import Tuning
from eval.analysis.tune.targets import ReplyForms
from eval.analysis.tune.trainer import accumulate_gradients, compute_losses
from eval.engine import LocalEngine
from eval.interventions.tuning import open_tuning
from tests.helpers.engine import QUESTIONS, build_reference_inputs, create_image, create_test_engine, encode_image
from tests.helpers.tiny_models import create_tiny_model
from tests.helpers.tuning_runs import SMALL_IMAGES, compute_run_losses, write_dot_dataset
from vlm_count.errors import UserError

EXAMPLE = TuningExample(
    "0", "0", partial(bytes, encode_image(create_image((60, 60)))), {QUESTIONS[0]: 2, QUESTIONS[1]: 0}
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma4"])
def test_lora_loss_equals_run_loss(family, tmp_path):
    engine = create_test_engine(*create_tiny_model(family))
    module_types = [type(module) for module in engine.model.modules()]
    adapter = LoraAdapter(engine.model, seed=0)
    loss = LoraLoss(engine, adapter, ReplyForms({}), [EXAMPLE], tmp_path)
    parameters = loss.init_parameters()
    for parameter in parameters.values():
        torch.nn.init.normal_(parameter, std=0.2, generator=torch.Generator().manual_seed(0))
    with adapter.inject_layers(parameters):
        expected = compute_run_losses(engine, [EXAMPLE], None)
    with engine.enable_gradients(), adapter.inject_layers():
        baseline, actual = (compute_losses(loss, values, [EXAMPLE]) for values in (loss.init_parameters(), parameters))
        accumulate_gradients(loss, parameters, [EXAMPLE])
        name = next(
            name for name in parameters if "up_proj.lora_B" in name or "v_proj.lora_B" in name
        )  # it acts on the image tokens too
        direction = torch.nn.functional.normalize(parameters[name].grad, dim=(0, 1))
        upper, lower = (
            compute_losses(loss, parameters | {name: parameters[name].detach() + step * direction}, [EXAMPLE])
            for step in (0.01, -0.01)
        )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(actual, baseline, atol=1e-3)
    assert float(upper - lower) / 0.02 == pytest.approx(float(parameters[name].grad.norm()), rel=0.05)
    assert [type(module) for module in engine.model.modules()] == module_types
    assert all(weight.requires_grad for weight in engine.model.parameters())


def test_model_with_adapter_is_rejected():
    model, _ = create_tiny_model("llava")
    with LoraAdapter(model, seed=0).inject_layers(), pytest.raises(UserError, match="already has a PEFT adapter"):
        LoraAdapter(model, seed=0)


def test_resumed_adapter_gives_same_replies_in_transformers(tmp_path, monkeypatch):
    checkpoint = tmp_path / "base"
    for component in create_tiny_model("qwen2_5_vl"):
        component.save_pretrained(checkpoint)
    monkeypatch.setattr(Tuning, "figures", lambda _: {})
    monkeypatch.setattr(pipeline, "CURVE_FRACTIONS", ())
    monkeypatch.setattr(trainer, "VALIDATION_INTERVAL", 1)
    monkeypatch.setattr(trainer, "TRAIN_BATCH_SIZE", 2)
    monkeypatch.setattr(LoraLoss, "learning_rates", (0.05,))
    dataset, out, calls = write_dot_dataset(tmp_path / "dots", 10, ["red"]), tmp_path / "lora.safetensors", []
    options = {"dataset": dataset, "method": "lora", "steps": 2, "max_new_tokens": 3, "processor_args": SMALL_IMAGES}

    def interrupt_second_step(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        accumulate_gradients(*arguments)

    monkeypatch.setattr(trainer, "accumulate_gradients", interrupt_second_step)
    with pytest.raises(KeyboardInterrupt):
        tune(checkpoint, out=out, **options)
    tuning = tune(checkpoint, out=out, **options)
    assert (len(calls), tuning.method, open_tuning(out).method) == (3, "lora", "lora")
    assert json.loads((out / "adapter_config.json").read_bytes())["base_model_name_or_path"] == str(checkpoint)

    model, processor = AutoModelForImageTextToText.from_pretrained(out), AutoProcessor.from_pretrained(checkpoint)
    replies = {run: rows.set_index("truth") for run, rows in tuning.tables["replies"].groupby("run")}
    for count, row in replies["lora"].iterrows():
        image = Image.open(dataset / f"scene{count - 1}.png")
        inputs = build_reference_inputs(processor, image, row["question"], **SMALL_IMAGES)
        tokens = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(tokens, skip_special_tokens=True) == row["reply"]
    assert list(replies["lora"]["reply"]) != list(replies["plain"]["reply"])

    for name in ("forward_job", "run_jobs"):
        monkeypatch.delattr(LocalEngine, name)
    assert str(tune(checkpoint, out=out, **options)) == str(tuning)
