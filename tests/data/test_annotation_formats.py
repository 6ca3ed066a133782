"""YOLO, Pascal VOC, LabelMe, box tables, conversations and VLMEvalKit files give the counts that they state."""

import base64
import json
import re

import pytest

from eval.data.images import decode_mask
from tests.helpers.custom_datasets import load_counts, load_sample_set, write_files
from tests.helpers.engine import create_image, encode_image
from vlm_count.errors import UserError


def make_yolo_labels(*class_indices):
    return "".join(f"{class_index} 0.{row + 1} 0.5 0.1 0.2\n" for row, class_index in enumerate(class_indices))


def make_yolo_files(images="images/{split}", labels="labels/{split}", splits=("train", "val", "test")):
    """Split number N has one image, with N + 1 objects of class 1."""
    files = {}
    for index, split in enumerate(splits):
        files[f"{images.format(split=split)}/a.png"] = index
        files[f"{labels.format(split=split)}/a.txt"] = make_yolo_labels(*[1] * (index + 1))
    return files


@pytest.mark.parametrize(
    "subpath", ["", "set", "set/data.yaml", "set/images", "set/labels", "set/images/test", "set/labels/test"]
)
def test_yolo_opens_from_any_directory(tmp_path, subpath):
    config = "train: ./images/train/\nval: ./images/val/\ntest: ./images/test/\nnames: [WBC, RBC]"
    write_files(tmp_path / "set", make_yolo_files() | {"data.yaml": config, "classes.txt": "other\nnames"})
    assert load_counts(tmp_path / subpath) == {("a.png", "RBC"): 3}


@pytest.mark.parametrize(
    "files",
    [
        make_yolo_files(splits=("train", "val"))
        | {"data.yaml": "path: /content/set\ntrain: images/train\nval: [images/val]\nnames:\n  0: cat\n  1: dog"},
        make_yolo_files("{split}/images", "{split}/labels", ("train", "valid"))
        | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat, dog]"},
        make_yolo_files("{split}/images", "{split}/labels", ("train", "valid")) | {"classes.txt": "0 cat\n1 dog"},
        make_yolo_files("{split}", "{split}", ("train", "val")) | {"obj.names": "\ufeffcat\r\ndog\r\n"},
        make_yolo_files(splits=("train", "val"))
        | {"t.txt": "./images/train/a.png", "v.txt": "/old/set/images/val/a.png\n"}
        | {"pets.yaml": "train: t.txt\nval: v.txt\nnames: [cat, dog]"},
        make_yolo_files(splits=("train", "val")) | {"images/test/unlabeled.png": 9, "labels/labels.txt": "cat\ndog"},
    ],
    ids=["mapping", "roboflow", "no config", "beside images", "image lists", "unlabeled test split"],
)
def test_yolo_defaults_to_validation_split(tmp_path, files):
    write_files(tmp_path, files)
    assert load_counts(tmp_path) == load_counts(tmp_path, split="val") == {("a.png", "dog"): 2}
    assert load_counts(tmp_path, split="train") == {("a.png", "dog"): 1}
    with pytest.raises(UserError, match="Unknown split 'test'"):
        load_sample_set(tmp_path, split="test")


def test_yolo_duplicates_and_missing_labels(tmp_path):
    files = {f"images/{name}.png": seed for seed, name in enumerate("abc")} | {"images/._a.png": "metadata"}
    files |= {"labels/a.txt": make_yolo_labels(0, 0) * 2, "labels/b.txt": "\n"}
    write_files(tmp_path, files | {"data.yaml": "train: images\nval: images\nnames: [ball]"})
    samples = load_sample_set(tmp_path)
    assert list(samples.rows["count"]) == [2, 0, 0]
    assert samples.points[0] == [[6, 20], [12, 20]]
    assert (samples.source.left_out, samples.source.unannotated_image_count) == ({"duplicate annotations": 2}, 2)


def test_yolo_skips_unlabeled_image(tmp_path):
    files = {"a.png": 0, "a.txt": make_yolo_labels(0), "b.png": 1, "b.txt": "", "c.png": 2, "classes.txt": "ball"}
    assert load_counts(write_files(tmp_path, files)) == {("a.png", "ball"): 1, ("b.png", "ball"): 0}
    assert load_sample_set(tmp_path).source.left_out == {"images with no annotation file": 1}


def test_yolo_polygons_and_unnamed_classes(tmp_path):
    write_files(tmp_path, {"a.png": 0, "a.txt": "0 0 0 0.5 0 0.5 0.5 0 0.5"})
    with pytest.raises(UserError, match="--class-name 0=WORDS"):
        load_sample_set(tmp_path)
    samples = load_sample_set(tmp_path, class_names={"0": "tiles"})
    [(_, _, [sample])] = samples.iter_by_image(samples.image_digests.notna())
    assert sample.text.startswith("Count the number of tiles")
    assert decode_mask(sample.mask).sum() == decode_mask(sample.mask)[:20, :30].sum() == 600


@pytest.mark.parametrize(
    ("labels", "message"),
    [("0 0.5 0.5 0.1 0.1\nthree cats", "Line 2 of .*a.txt is not a YOLO label"), ("2 0.5 0.5 0.1 0.1", "index 2")],
)
def test_yolo_rejects_invalid_lines(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        load_sample_set(write_files(tmp_path, {"a.png": 0, "a.txt": labels, "classes.txt": "cat\ndog"}))


def make_voc_xml(file_name, *labels):
    objects = "".join(
        f"<object><name>{label}</name><difficult>{index % 2}</difficult><part><name>stem</name></part>"
        f"<bndbox><xmin>{index}</xmin><ymin>0</ymin><xmax>10</xmax><ymax>8</ymax></bndbox></object>"
        for index, label in enumerate(labels)
    )
    return f"<annotation><filename>{file_name}</filename><size><width>0</width></size>{objects}</annotation>"


def test_voc_counts_listed_split(tmp_path):
    files = {"JPEGImages/a.jpg": 0, "JPEGImages/b.jpg": 1, "JPEGImages/c.jpg": 2}
    files["Annotations/a.xml"] = make_voc_xml("b.jpg", "apple", "apple", "pear")  # renamed after labeling
    files["Annotations/b.xml"] = make_voc_xml("b.jpg", "pear")
    root = write_files(tmp_path / "VOCdevkit" / "VOC2012", files)
    expected = {("a.jpg", "apple"): 2, ("a.jpg", "pear"): 1}
    assert load_counts(root) == load_counts(root / "JPEGImages") == expected | {("b.jpg", "pear"): 1}
    assert load_sample_set(root).source.left_out == {"images with no annotation file": 1}
    splits = {"train.txt": "b\n", "val.txt": "a\n", "pear_test.txt": "a  1\nb -1\n"}
    write_files(root / "ImageSets" / "Main", splits)
    assert load_counts(tmp_path) == expected
    assert load_counts(tmp_path, split="train") == {("b.jpg", "pear"): 1}


def make_shape(label, shape_type, points, group_id=None):
    return {"label": label, "points": points, "group_id": group_id, "shape_type": shape_type}


def test_labelme_merges_groups_and_spellings(tmp_path):
    shapes = [
        make_shape("apple", "rectangle", [[0, 0], [10, 10]]),
        make_shape("apple", "circle", [[20, 20], [25, 20]]),
        make_shape("Apple ", "point", [[30, 30]]),
        make_shape("pear", "polygon", [[0, 0], [10, 0], [10, 10], [0, 10]], group_id=0),
        make_shape("pear", "polygon", [[20, 0], [30, 0], [30, 10], [20, 10]], group_id=0),
        make_shape("__ignore__", "point", [[1, 1]]),
    ]
    image_data = base64.b64encode(encode_image(create_image((60, 40), 0))).decode()
    content = {"shapes": shapes, "imagePath": "..\\x\\a.png", "imageData": image_data}
    samples = load_sample_set(write_files(tmp_path, {"a.json": content | {"imageWidth": 60, "imageHeight": 40}}))
    assert load_counts(tmp_path) == {("a.png", "apple"): 3, ("a.png", "pear"): 1}
    [(_, _, [apples, pears])] = samples.iter_by_image(samples.image_digests.notna())
    assert (apples.points, decode_mask(pears.mask).sum()) == ([[5, 5], [20, 20], [30, 30]], 200)


BOX_TABLE = (
    "filename,class,xmin,ymin,xmax,ymax,plot\na.png,coin,0,0,4,4,p\nb.png,coin,0,0,4,4,p\na.png,coin,2,2,6,6,p\n"
)


@pytest.mark.parametrize(
    "text",
    [
        BOX_TABLE,
        "\ufeffTitle\r\n" + BOX_TABLE.replace(",", ";").replace("\n", "\r\n").replace("class", " Class"),
        BOX_TABLE.replace("filename,class,xmin,ymin,xmax,ymax", "image_name,label_name,x,y,w,h").replace("6,6", "4,4"),
        BOX_TABLE.replace("coin,2", "COIN,2"),
    ],
)
def test_box_table_counts_rows(tmp_path, text):
    write_files(tmp_path / "test", {"a.png": 0, "b.png": 1, "_annotations.csv": text})
    assert load_counts(tmp_path) == {("a.png", "coin"): 2, ("b.png", "coin"): 1}
    samples = load_sample_set(tmp_path / "test" / "_annotations.csv", columns={"group": "plot"})
    assert (samples.points[0], list(samples.rows["layout_id"])) == ([[2, 2], [4, 4]], ["p", "p"])


def test_count_column_overrides_box_format(tmp_path):
    write_files(tmp_path, {"a.png": 0, "rows.csv": "filename,count,xmin,ymin,xmax,ymax\na.png,7,0,0,4,4"})
    assert list(load_sample_set(tmp_path / "rows.csv").rows["count"]) == [7]


TURNS = ["<image>\nHow many cats are there?", "There are two cats.", "What year is it?", "2020"]
TURNS += ["How many of them are black?", "1", "Count the dogs.", "{0}", "How many birds?", "I cannot tell."]


@pytest.mark.parametrize("dialect", ["llava", "sharegpt", "content parts"])
def test_conversations_yield_counting_turns(tmp_path, dialect):
    roles = ["user", "assistant"] * 5
    if dialect == "llava":
        turns = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 5, TURNS, strict=True)]
        records = [{"id": 7, "image": "a.png", "conversations": turns}, {"id": 8, "conversations": turns}]
    elif dialect == "sharegpt":
        turns = [{"role": role, "content": text} for role, text in zip(["system", *roles], ["Hi", *TURNS], strict=True)]
        records = [{"messages": turns, "images": ["images/a.png"]}, {"messages": turns, "images": ["a.png", "b.png"]}]
    else:
        turns = [{"role": role, "content": [{"text": text}]} for role, text in zip(roles, TURNS, strict=True)]
        turns[0]["content"].append({"type": "image", "image": "a.png"})
        records = [{"messages": turns}, {"messages": turns[2:]}]
    write_files(tmp_path, {"images/a.png": 0, "chat.jsonl": "\n".join(map(json.dumps, records))})
    samples = load_sample_set(tmp_path, instruction="")
    expected = [["How many cats are there?", 2], ["Count the dogs.", 0]]
    assert samples.rows[["question", "count"]].to_numpy().tolist() == expected
    assert list(samples.source.left_out.values()) == [1, 1, 1, 1]


def test_vlmevalkit_resolves_images_and_options(tmp_path):
    first, second = (
        base64.b64encode(encode_image(create_image((400, 400), seed)) + bytes(150_000)).decode() for seed in (0, 1)
    )
    lines = [
        "index\timage\tquestion\tanswer\tA\tB",
        f"10\t{first}\tHow many cats?\t4\t\t",
        "11\t12\tHow many dogs?\tB\t2\tthree",
        f"12\t{second}\tWhich color?\tred\t\t",
        "13\t10\tHow many hats?\t0\t\t",
    ]
    samples = load_sample_set(write_files(tmp_path, {"bench.tsv": "\n".join(lines)}))
    assert samples.rows[["index", "count"]].to_numpy().tolist() == [["10", 4], ["11", 3], ["13", 0]]
    assert samples.image_digests[0] == samples.image_digests[2] != samples.image_digests[1]
    write_files(tmp_path, {"bench.tsv": "\n".join(lines[:3])})
    with pytest.raises(UserError, match=r"index 11 .* is '12', which is neither base64 nor"):
        load_sample_set(tmp_path)


def test_multiple_datasets_are_listed(tmp_path):
    write_files(tmp_path, {"one/a.png": 0, "one/a.txt": "", "two/a.png": 0, "two/a.xml": make_voc_xml("a.png", "cat")})
    with pytest.raises(UserError, match=r"several datasets.*one \(YOLO\), two \(Pascal VOC\)"):
        load_sample_set(tmp_path)


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Is the number of cats 3?", "No", []),
        ("Look closely. Does the count exceed 2?", "Yes, it exceeds 2.", []),
        ("What is the number of the bus?", "42", []),
        ("Read the phone number of shop A.", "5550123", []),
        ("How many cats are there?", "There are about twenty cats.", []),
        ("How many cats are there?", "~20", []),
        ("How many cats are there?", "20 or so", []),
        ("How many cats are there?", "20+", []),
        ("How many cats are there?", "At least 20.", []),
        ("How many cats are there?", "3 or 4", []),
        ("How many litres are there?", "2.5", []),
        ("How many animals are there?", "There are 3 cats and 2 dogs.", []),
        ("How many cats are there?", "Four cats sit around the table.", [4]),
        ("Can you count the cats?", "Yes, there are 4 cats.", [4]),
        ("Do you see how many cats there are?", "4", [4]),
        ("Are there any cats? Count them.", "4", [4]),
        ("What is the number of the red apples?", "4", [4]),
        ("What is the total number of sheep?", "4", [4]),
    ],
)
def test_conversations_accept_only_exact_counts(tmp_path, question, answer, expected):
    texts = [question, answer, "How many dogs?", "7", "And how many are black?", "1"]
    turns = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 3, texts, strict=True)]
    write_files(tmp_path, {"a.png": 0, "chat.json": [{"image": "a.png", "conversations": turns}]})
    assert list(load_sample_set(tmp_path).rows["count"]) == [*expected, 7]


@pytest.mark.parametrize("group_id", ["", "null", "None", {}])
def test_labelme_placeholder_group_is_no_group(tmp_path, group_id):
    shapes = [make_shape("apple", "point", [[x, 5]], group_id) for x in (10, 20, 30)]
    write_files(tmp_path, {"a.png": 0, "a.json": {"shapes": shapes, "imagePath": "a.png"}})
    assert load_counts(tmp_path) == {("a.png", "apple"): 3}


def test_voc_skips_deleted_objects(tmp_path):
    objects = "".join(f"<object><name>cat</name><deleted>{flag}</deleted></object>" for flag in (0, 1, 0))
    write_files(tmp_path, {"a.png": 0, "a.xml": f"<annotation>{objects}</annotation>"})
    assert load_counts(tmp_path) == {("a.png", "cat"): 2}


@pytest.mark.parametrize(
    "files",
    [
        {"boxes.csv": "filename,class,xmin,ymin,xmax,ymax\na.png,cat,0,0,4,4\nb.png,cat,0,0,0,0"},
        {"boxes.csv": "filename,class,x,y,w,h\na.png,cat,0,0,4,4\nb.png,cat,-1,-1,-1,-1"},
        {"a.txt": make_yolo_labels(0), "b.txt": "0 0 0 0 0", "classes.txt": "cat"},
        {"a.xml": make_voc_xml("a.png", "cat"), "b.xml": re.sub(">(10|8)<", ">0<", make_voc_xml("b.png", "cat"))},
    ],
    ids=["CSV zeros", "CSV negative", "YOLO", "VOC"],
)
def test_placeholder_box_is_no_object(tmp_path, files):
    write_files(tmp_path, files | {"a.png": 0, "b.png": 1})
    assert load_counts(tmp_path) == {("a.png", "cat"): 1, ("b.png", "cat"): 0}


def test_yolo_ignores_unrelated_parent_config(tmp_path):
    files = make_yolo_files(splits=("train",)) | {"data.yaml": "train: images/train\nnames: [cat, dog]"}
    files |= {"labels/train/classes.txt": "stale\nnames"}
    files |= {"new/a.png": 1, "new/a.txt": make_yolo_labels(0, 0), "new/b.png": 2, "new/classes.txt": "dog\ncat"}
    write_files(tmp_path, files)
    assert load_counts(tmp_path / "new") == {("a.png", "dog"): 2}
    assert load_counts(tmp_path / "images" / "train") == {("a.png", "dog"): 1}
