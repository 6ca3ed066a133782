"""`--tuned` runs, `predict`, and tunings on the Hub. They share one tuning of each method."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from eval import check_runs, evaluate_model, predict_counts, push_tuning
from eval.analysis import predict
from eval.data.images import decode_image, encode_image
from eval.engine import EngineFactory, RequestOutput
from eval.engine.local import LocalEngine
from eval.engine.types import FollowUp
from eval.interventions.tuning import assign_labels, open_tuning
from eval.metadata import MANIFEST_FILE
from eval.models.checkpoints import find_checkpoint
from eval.runs.schema import READOUT_FLAG, TRAINED_FLAG
from tests.helpers.custom_datasets import load_sample_set, write_files
from tests.helpers.engine import create_image
from tests.helpers.fake_hub import FakeRepo
from tests.helpers.tiny_models import create_tiny_model
from tests.helpers.tunings import PROMPT_OPTIONS, ROW_OPTIONS, write_photos, write_tunings
from vlm_count.errors import UserError

FAST = {"max_new_tokens": 3, "share": "nothing"}


@pytest.fixture(scope="module")
def tunings(checkpoint, tmp_path_factory):
    return write_tunings(checkpoint, tmp_path_factory.mktemp("tunings"))


@pytest.fixture
def photos(tmp_path):
    """Other images and groups than in training, in a dataset of the same name."""
    return write_photos(tmp_path / "photos", {"north_1.png": 11, "south_1.png": 12})


@pytest.fixture
def run_tuned(checkpoint, photos, tmp_path):
    def run(tuned, model=checkpoint, processor=None, **options):
        defaults = FAST | {"dataset": photos, "output_dir": tmp_path / "results", "follow_up": False}
        return evaluate_model(model, processor, tuned=tuned, **defaults | options)

    return run


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(EngineFactory, "create_engine", lambda *_, **__: pytest.fail("the weights were loaded"))


def list_replies(stored):
    return stored.predictions["reply"].tolist()


@pytest.mark.slow
def test_readout_run(run_tuned, tunings, checkpoint, photos):
    baseline, tuned = run_tuned(tunings["readout"])
    assert tuned.run.has_baseline(baseline.run)
    assert (tuned.run.reweight, tuned.run.tuning_method) == ("readout:file=head", "readout")
    assert (baseline.run.flags, tuned.run.flags) == ([], [TRAINED_FLAG, READOUT_FLAG])
    assert list(check_runs([baseline, tuned], str(photos)).values()) == [[], []]
    counts = predict_counts(checkpoint, images=photos, labels=["RBC", "Cats"], tuned=tunings["readout"])
    assert counts["count"].tolist() == tuned.predictions["prediction"].tolist()
    assert (counts["count"] > 12).tolist() == [False, True] * 2
    [plain] = run_tuned(None, **PROMPT_OPTIONS, **ROW_OPTIONS)
    assert plain.run == baseline.run


@pytest.mark.slow
def test_lora_run_equals_adapter_as_model(run_tuned, tunings):
    baseline, tuned = run_tuned(tunings["lora"])
    [expected] = run_tuned(None, tunings["lora"], **PROMPT_OPTIONS, **ROW_OPTIONS)
    assert list_replies(tuned) == list_replies(expected) != list_replies(baseline)
    assert (tuned.run.tuning_method, tuned.run.flags) == ("lora", [TRAINED_FLAG])


def test_lora_restores_loaded_model(tunings, checkpoint, photos):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint)
    processor, modules = AutoProcessor.from_pretrained(checkpoint), list(model.modules())
    for _ in range(2):
        predict_counts(model, processor, images=photos / "north_1.png", labels="cats", tuned=tunings["lora"], **FAST)
    assert list(model.modules()) == modules
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.slow
def test_gains_run_equals_reweighting(run_tuned, tunings, tmp_path):
    _, tuned = run_tuned(tunings["gains"])
    _, expected = run_tuned(None, reweight=f"tuned:file={tunings['gains']}", **PROMPT_OPTIONS, **ROW_OPTIONS)
    assert (tuned.run, tuned.run.tuning_method) == (expected.run, "gains")
    bare = open_tuning(shutil.copy(tunings["gains"], tmp_path))
    assert (bare.manifest, bare.get_prompt_options()) == (None, {"processor_args": {"do_normalize": False}})


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system_prompt": "Guess."}, '--system-prompt is "Guess.", but .* with "Be exact."'),
        ({"instruction": ""}, '--instruction is "", but'),
        ({"processor_args": {"do_normalize": True}}, "--processor-arg do_normalize is true, but .* with false"),
        ({"processor_args": {"do_rescale": False}}, "--processor-arg do_rescale is false"),
        ({"template_args": {"enable_thinking": True}}, "tuned without it"),
        ({"processor": "ada/other"}, "Omit --processor"),
        ({"prompts": "ladder"}, "--prompts cannot be combined"),
        ({"reweight": "amplify"}, "--reweight cannot be combined"),
        ({"probabilities": True}, "a read-out generates no reply"),
        ({"class_names": {"RBC": "discs"}}, "never learned the label 'discs'"),
    ],
)
def test_conflicting_option(run_tuned, tunings, options, message):
    with pytest.raises(UserError, match=message):
        run_tuned(tunings["readout"], **options)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize("method", ["gains", "readout", "lora"])
@pytest.mark.parametrize(("seeds", "unit"), [({"new_1.png": 0}, "images"), ({"site0_2.png": 30}, "groups")])
def test_overlap(run_tuned, tunings, tmp_path, method, seeds, unit):
    with pytest.raises(UserError, match=f"Train/test overlap: 1 evaluation {unit}"):
        run_tuned(tunings[method], dataset=write_photos(tmp_path / "other" / "photos", seeds))


def test_other_base_model(run_tuned, tunings, checkpoint, photos):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint)
    with torch.no_grad():
        model.get_input_embeddings().weight[5, 3] += 1
    processor = AutoProcessor.from_pretrained(checkpoint)
    with pytest.raises(UserError, match="has other weights"):
        run_tuned(tunings["lora"], model, processor)
    with pytest.raises(UserError, match="has other weights"):
        predict_counts(model, processor, images=photos, tuned=tunings["readout"])
    with pytest.raises(UserError, match="another kind or size"):
        run_tuned(tunings["readout"], *create_tiny_model("smolvlm"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("readout.safetensors", b"x", "changed after tuning"),
        (MANIFEST_FILE, b'{"format_version": 99}', "newer format 99"),
        (MANIFEST_FILE, b'{"format_v', "cut short"),
        (MANIFEST_FILE, None, "not a finished tuning"),
    ],
)
def test_damaged_tuning(tunings, tmp_path, name, content, message):
    path = shutil.copytree(tunings["readout"], tmp_path / "copy") / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=message):
        open_tuning(path.parent)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("count\n0.png,1\n1.png,2", ["objects", "objects"]),
        ("count,label,question\n0.png,1,cat,Cats?\n1.png,2,dog,Dogs?", ["cat", "dog"]),
        ("count,label,question\n0.png,1,cat,Big cats?\n1.png,2,cat,Small cats?", ["Big cats?", "Small cats?"]),
    ],
)
def test_assign_labels(tmp_path, table, expected):
    write_files(tmp_path, {"0.png": 0, "1.png": 1, "metadata.csv": f"file_name,{table}"})
    assert assign_labels(load_sample_set(tmp_path)).tolist() == expected


@pytest.mark.parametrize("format", ["csv", "json"])
def test_predict_command(command, checkpoint, tunings, photos, monkeypatch, format):
    monkeypatch.chdir(photos)
    (photos / "broken.jpg").write_text("not an image")
    shutil.copy(photos / "north_1.png", photos / "=1+1,a.png")
    options = ["--model", checkpoint, "--tuned", tunings["readout"], "--format", format]
    code, out, err = command("predict", *options, ".", "north_1.png", "missing.png")
    rows = json.loads(out) if format == "json" else list(csv.DictReader(io.StringIO(out)))
    first = "=1+1,a.png" if format == "json" else "'=1+1,a.png"
    assert [(row["image"], row["label"]) for row in rows] == [
        (name, label) for name in (first, "north_1.png", "south_1.png") for label in ("red cells", "cats")
    ]
    count = int(rows[0]["count"])
    assert (int(rows[0]["high"]), rows[1]["high"] or None) == (count + int((count + 1) ** 0.5), None)
    assert code == 1
    assert all(text in err for text in ("Cannot read broken.jpg", "Cannot read missing.png", "2 of the images"))


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tuned", "readout", "--label", "pears", "."], "never learned the label 'pears'"),
        (["--tuned", "absent", "."], "There is no tuning at absent"),
        (["."], "Name what to count"),
        (["--label", " ", "."], "must be words"),
        (["--label", "<|image_pad|>", "."], "image token"),
        (["--label", "cats", "--format", "xml", "."], "Unknown format"),
        (["--label", "cats", "empty"], "There is no image in empty"),
    ],
)
def test_predict_bad_argument(command, checkpoint, tunings, photos, monkeypatch, arguments, message):
    monkeypatch.chdir(photos)
    (photos / "empty").mkdir()
    code, out, err = command("predict", "--model", checkpoint, *(tunings.get(word, word) for word in arguments))
    assert (code, out) == (1, "")
    assert message in err


def test_predict_order_and_missing_counts(checkpoint, photos, monkeypatch):
    replies = [
        {"text": "{4}"},
        {"text": "Many.", "follow_up": FollowUp("7", cut_off=False)},
        {"text": "Many.", "follow_up": FollowUp("lots", cut_off=False)},
        {"text": "1, 2, 3", "cut_off": True},
    ]

    def run_reversed(self, jobs):
        requests = [request for job in jobs for request in job.requests]
        yield from reversed([RequestOutput(request, **reply) for request, reply in zip(requests, replies, strict=True)])

    monkeypatch.setattr(LocalEngine, "run_jobs", run_reversed)
    images = [create_image((60, 60)), photos / "missing.png", photos / "north_1.png"]
    table = predict_counts(checkpoint, images=images, labels=["cats", "dogs"], **FAST)
    assert table["image"].tolist()[::2] == ["image 0", *map(str, images[1:])]
    assert table["count"].fillna(-1).tolist() == [4, 7, -1, -1, -1, -1]
    assert table["status"].tolist() == [*["answered"] * 2, *["unreadable"] * 2, "no_count", "cut_off"]


@pytest.mark.parametrize("method", [None, "readout"])
@pytest.mark.usefixtures("forced_count_reply")
def test_one_image_is_encoded_once(checkpoint, tunings, photos, method):
    model, calls = AutoModelForImageTextToText.from_pretrained(checkpoint), []
    model.model.visual.patch_embed.register_forward_hook(lambda *_: calls.append("vision"))
    model.model.language_model.register_forward_hook(lambda *_: calls.append("decoder"))
    options = {"labels": "cats", "tuned": tunings.get(method), "max_new_tokens": 1}
    predict_counts(model, AutoProcessor.from_pretrained(checkpoint), images=photos / "north_1.png", **options)
    assert calls == (["vision"] if method else ["vision", "decoder"])


def test_predict_streams(checkpoint, tunings, photos, monkeypatch):
    validated = []
    monkeypatch.setattr(predict, "_validate_image", lambda image: validated.append(image) or photos / "north_1.png")
    settings, _ = predict.resolve_settings(checkpoint, None, {"tuned": tunings["readout"]})
    predictions = predict.iter_predictions(settings, [f"{index}.png" for index in range(10_000)], ["cats"])
    assert next(predictions).image == "0.png"
    predictions.close()
    assert len(validated) < 100


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK", "I;16", "1"])
def test_pil_image_equals_file(tmp_path, mode):
    exif, path = Image.Exif(), tmp_path / f"a.{'jpg' if mode == 'CMYK' else 'png'}"
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 16) if mode == "I;16" else Image.fromarray(pixels)
    image.convert(mode).save(path, exif=exif)
    with Image.open(path) as opened:
        decoded = decode_image(encode_image(opened))
    assert (decoded.size, decoded.tobytes()) == ((20, 30), decode_image(path).tobytes())


@pytest.mark.parametrize("method", ["gains", "readout", "lora"])
def test_push_and_use_by_id(hub, tunings, checkpoint, photos, run_tuned, method):
    push_tuning(tunings[method], "ada/cells", public=True)
    files = hub.repos["model", "ada/cells"].commits[-1]
    private_texts = [str(checkpoint.parent), str(tunings[method].parent), "site0", "(.+)"]
    assert not [text for text in private_texts for content in files.values() if text.encode() in content]
    assert b"red cells: 12 held-out counts; a count of 10 has the range 7 to 13" in files["README.md"]
    assert open_tuning("ada/cells").digest == open_tuning(tunings[method]).digest
    table = predict_counts(checkpoint, images=photos / "north_1.png", labels="cats", tuned="ada/cells", **FAST)
    assert table["method"].tolist() == [method]
    with pytest.raises(UserError, match="Pass the same --group-pattern"):
        run_tuned("ada/cells")


@pytest.mark.slow
def test_hub_model_stays_at_tuned_commit(hub, tunings, checkpoint, photos, tmp_path):
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    hub.repos["model", "ada/base"] = repo = FakeRepo(commits=[files])
    path = shutil.copytree(tunings["readout"], tmp_path / "copy") / MANIFEST_FILE
    manifest = json.loads(path.read_bytes())
    manifest["record"] |= {"model": "ada/base", "commit": find_checkpoint("ada/base").commit}
    path.write_text(json.dumps(manifest))
    repo.commits.append(files | {"config.json": b"{}"})
    assert predict_counts("ada/base", images=photos, tuned=path.parent)["count"].notna().all()


def test_push_is_private_and_replaces_only_tunings(hub, tunings):
    push_tuning(tunings["lora"], "ada/cells")
    push_tuning(tunings["readout"], "ada/cells")
    repo = hub.repos["model", "ada/cells"]
    assert repo.private
    assert set(repo.commits[-1]) - {".gitattributes"} == {"README.md", MANIFEST_FILE, "readout.safetensors"}
    hub.repos["model", "ada/model"] = FakeRepo(commits=[{"README.md": b"mine"}])
    with pytest.raises(UserError, match="not a tuning"):
        push_tuning(tunings["readout"], "ada/model")
    with pytest.raises(UserError, match="neither a local path nor a tuning"):
        open_tuning("ada/model")
