"""Local datasets: image directories, spreadsheet exports, parquet files and FSC-147."""

import json

import pytest
import torch
import transformers
from PIL import Image

from eval.data import sam
from eval.models import loader
from space.images import ImageProvider
from tests.helpers import custom_datasets
from tests.helpers.custom_datasets import METADATA_CSV, load_sample_set
from tests.helpers.fake_hub import FakeRepo
from vlm_count.errors import UserError

CAT_QUESTION = "Count the number of cats in this image. Answer the count within curly brackets."


@pytest.fixture
def directory(tmp_path):
    return custom_datasets.write_image_directory(tmp_path)


def test_extra_columns_become_breakdowns(evaluate, directory):
    [stored] = evaluate(dataset=directory)
    rows = stored.predictions
    assert (list(rows["count"]), rows["question"][0], rows["layout_id"].nunique()) == ([7, 12, 0], CAT_QUESTION, 3)
    assert [(group.key["place"], group.n) for group in stored.run.breakdowns["place"]] == [("in", 2), ("out", 1)]
    assert "file_name" not in stored.run.breakdowns
    assert ImageProvider([]).get_image_uri(stored.run, rows.iloc[0]) is None
    assert ImageProvider([str(directory)]).get_image_uri(stored.run, rows.iloc[0]).startswith("data:image/jpeg")


@pytest.mark.parametrize(
    "text",
    [
        METADATA_CSV.replace(",", ";"),
        METADATA_CSV.replace(",", "\t"),
        "\ufeff" + METADATA_CSV.replace("\n", "\r\n"),
        METADATA_CSV.replace("file_name,count,label", " File Name , COUNT,Label"),
        METADATA_CSV.replace(",7,", ",7.0,").replace(",12,", ", 12 ,"),
        METADATA_CSV.replace(",12,", ",1.2E+01,"),
        METADATA_CSV.replace(",", ";").replace(";7;", ";7,0;"),
        METADATA_CSV.replace("\nb.png", "\n\n,,,\nb.png") + "\n\n",
        "My photos, counted in May\n\n" + METADATA_CSV,
        "sep=;\n" + METADATA_CSV.replace(",", ";"),
        METADATA_CSV.replace("\n", ",,\n").replace("cats", '"cats"'),
    ],
)
def test_spreadsheet_dialects_give_equal_fingerprints(directory, text):
    expected_fingerprint = load_sample_set(directory).fingerprint
    (directory / "metadata.csv").write_text(text, encoding="utf-8", newline="")
    assert load_sample_set(directory).fingerprint == expected_fingerprint


def test_json_lines_matches_csv(directory):
    expected_fingerprint = load_sample_set(directory).fingerprint
    (directory / "metadata.csv").unlink()
    rows = [line.split(",") for line in METADATA_CSV.split()[1:]]
    lines = [
        json.dumps({"path": path, "n": int(n), "label": label, "place": location}) for path, n, label, location in rows
    ]
    (directory / "metadata.jsonl").write_text("\n\n".join(lines))
    assert (
        load_sample_set(directory.parent, split="photos", columns={"image": "path", "count": "N"}).fingerprint
        == expected_fingerprint
    )
    with pytest.raises(UserError, match="--column image=NAME: path, n"):
        load_sample_set(directory)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.png,2.5,cats,in", "row 4: the count '2.5' is not a whole number"),
        ("c.png,-1,cats,in", "row 4: the count '-1'"),
        ("c.png,1.000,cats,in", "row 4: the count '1.000'"),
        ("c.png,,cats,in", "row 4: the count is missing"),
        (",3,cats,in", "row 4: the image is missing"),
        ("gone.png,3,cats,in", "row 4: there is no file .*gone.png"),
        ("metadata.csv,3,cats,in", "row 4: metadata.csv is not in an image format"),
        ("torn.png,3,cats,in", "row 4: torn.png is broken"),
        ("huge.png,3,cats,in", "row 4: huge.png is larger than 80 megapixels"),
        ("c.png,3,<|image_pad|>,in", "row 4: the question holds"),
        ("c.png,3,cats, big ones,in", "Row 4 .* more cells than its header"),
    ],
)
def test_invalid_row_fails_before_model_load(evaluate, directory, monkeypatch, row, message):
    (directory / "torn.png").write_bytes((directory / "a.png").read_bytes()[:90])
    if "huge" in row:
        Image.new("1", (9000, 9000)).save(directory / "huge.png")
    (directory / "metadata.csv").write_text(METADATA_CSV.replace("c.png,0,cats,in", row))
    monkeypatch.setattr(loader, "_load_model", None)
    with pytest.raises(UserError, match=message):
        evaluate(dataset=directory)


def test_identical_images_share_layout(directory):
    (directory / "copy.png").write_bytes((directory / "a.png").read_bytes())
    (directory / "metadata.csv").write_text(
        f"file_name,count,id,status\n{directory}/a.png,1,x,s\nb.png,2,x,s\ncopy.png,1,y,s\n"
    )
    samples = load_sample_set(directory)
    assert (samples.rows["layout_id"].nunique(), list(samples.rows["source_id"])) == (2, ["x", "x", "y"])
    assert str(directory) not in samples.rows.to_csv()
    assert sorted(len(image_samples) for *_, image_samples in samples.iter_by_image(samples.image_digests.notna())) == [
        1,
        2,
    ]


@pytest.fixture
def count_bench(tmp_path):
    return custom_datasets.write_count_bench(tmp_path)


def test_countbenchqa_loads_from_hub_and_file(hub, count_bench):
    files = {"data/test-00000-of-00001.parquet": count_bench.read_bytes()}
    files["data/train-00000-of-00001.parquet"] = count_bench.read_bytes()
    hub.repos["dataset", "vikhyatk/CountBenchQA"] = FakeRepo(commits=[files])
    samples = load_sample_set("vikhyatk/CountBenchQA")
    assert list(samples.rows["count"]) == [2, 9, 4]
    assert samples.rows["question"][0] == "How many cats are there? Answer the count within curly brackets."
    assert samples.fingerprint == load_sample_set(count_bench).fingerprint
    with pytest.raises(UserError, match="Unknown split 'val'"):
        load_sample_set("vikhyatk/CountBenchQA", split="val")


@pytest.fixture
def fsc147(tmp_path):
    return custom_datasets.write_fsc147(tmp_path)


def test_fsc147_directory_is_detected(fsc147):
    samples = load_sample_set(fsc147)
    assert (list(samples.rows["count"]), list(samples.rows["label"])) == ([2, 1], ["sea shells", "cats"])
    assert samples.points.iloc[0] == [[10.5, 20.0], [60.0, 40.0]]
    assert list(load_sample_set(fsc147, split="val").rows["question"]) == [CAT_QUESTION]


@pytest.fixture
def tiny_sam(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    vision = {"hidden_size": 32, "output_channels": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 32}
    config = transformers.SamConfig(
        vision_config=vision | {"image_size": 64, "num_pos_feats": 16, "global_attn_indexes": [0]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    transformers.SamModel(config).save_pretrained(tmp_path / "sam")
    images = transformers.SamImageProcessor(size={"longest_edge": 64}, pad_size={"height": 64, "width": 64})
    transformers.SamProcessor(images).save_pretrained(tmp_path / "sam")
    return tmp_path / "sam"


@pytest.mark.slow
def test_sam_masks_are_cached(evaluate, fsc147, directory, tiny_sam, monkeypatch):
    prompts, segment = [], sam.segment_image
    monkeypatch.setattr(sam, "segment_image", lambda *args: prompts.append(args[-1]) or segment(*args))
    baseline, guided = evaluate(dataset=fsc147, reweight=["mask"], sam=tiny_sam)
    evaluate(dataset=fsc147, record_attention=True, sam=tiny_sam)
    assert prompts == [[[10.5, 20.0], [60.0, 40.0]], [[30.0, 30.0]]]
    assert guided.run.sources[0].startswith("sam@")
    assert evaluate(dataset=fsc147)[0].run == baseline.run
    evaluate(dataset=directory, reweight=["mask"], sam=tiny_sam)
    assert prompts[2:] == [None] * 3
