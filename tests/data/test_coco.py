"""COCO files as converters and annotation tools write them."""

import json

import numpy as np
import pytest
from PIL import Image

from eval.data.annotations.objects import rasterize_segmentations
from eval.data.images import decode_image, decode_mask
from eval.data.sam import add_sam_masks
from tests.helpers import custom_datasets
from tests.helpers.custom_datasets import load_counts, load_sample_set, write_files
from vlm_count.errors import UserError

SQUARE = [10, 10, 20, 10, 20, 20, 10, 20]
RUN_LENGTHS = {"size": [40, 60], "counts": [85, 10, 30, 10, 2265]}


def make_coco(annotations, images=({}, {}), **top_level):
    """Image N is N.png. Each annotation is a cat in 0.png, unless it overrides those fields."""
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 60, "height": 40} | x for n, x in enumerate(images)],
        "annotations": [{"id": n, "image_id": 0, "category_id": 1} | entry for n, entry in enumerate(annotations)],
        "categories": [{"id": 1, "name": "cat"}],
    } | top_level


def write_coco(root, *arguments, **options):
    return write_files(root, {"images/0.png": 0, "images/1.png": 1, "result.json": make_coco(*arguments, **options)})


def get_first_sample(samples):
    return next(samples.iter_by_image(samples.image_digests.notna()))[2][0]


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([{}, {"ignore": 1}, {"ignore": 0}, {"image_id": 1}], [2, 1]),
        ([{"id": 5}, {"id": 5}, {"id": 5, "image_id": 1}], [1, 1]),
        ([{"segmentation": RUN_LENGTHS, "iscrowd": 1, "attributes": {"occluded": False}}] * 2, [2, 0]),
        ([{"segmentation": RUN_LENGTHS, "iscrowd": 1}, {}, {"image_id": 1}], [1]),
        ([{"iscrowd": 1, "ignore": 1}, {"image_id": 1}], [1]),
    ],
    ids=["ignore", "repeated id", "CVAT brush masks", "crowd", "ignored crowd"],
)
def test_only_objects_are_counted(tmp_path, annotations, expected):
    assert list(load_counts(write_coco(tmp_path, annotations)).values()) == expected


def test_lvis_requires_exhaustive_categories(tmp_path):
    flags = [([1], []), ([], []), ([], [1]), ([], [])]
    images = [
        {"coco_url": f"http://example.org/val2017/{n}.png", "not_exhaustive_category_ids": a, "neg_category_ids": b}
        for n, (a, b) in enumerate(flags)
    ]
    content = make_coco([{}, {"image_id": 1}], images)
    for image in content["images"]:
        del image["file_name"]
    write_files(tmp_path, {f"val2017/{n}.png": n for n in range(4)} | {"lvis_v1_val.json": content})
    assert load_counts(tmp_path) == {("val2017/1.png", "cat"): 1, ("val2017/2.png", "cat"): 0}


def test_label_studio_paths_and_unfinished_tasks(tmp_path):
    images = [{"file_name": f"/label-studio/data/media/upload/3/{n}.png"} for n in range(2)]
    write_coco(tmp_path, [{}], images, info={"contributor": "Label Studio"})
    assert load_counts(tmp_path) == {("0.png", "cat"): 1}
    assert "unfinished" in str(load_sample_set(tmp_path).source.left_out)


def test_ambiguous_image_paths_are_rejected(tmp_path):
    with pytest.raises(UserError, match="equally named images"):
        load_sample_set(write_coco(tmp_path, [{}], [{"file_name": "day/0.png"}, {"file_name": "night/0.png"}]))


def test_prefixed_split_files_locate_images(tmp_path):
    splits = {"all": 3, "test": 1, "train": 2}
    files = {f"annotations/pets_instances_{split}.json": make_coco([{}] * n, [{}]) for split, n in splits.items()}
    write_files(tmp_path, files | {"data/images/0.png": 0, "data/json/0.json": make_coco([{}] * 9, [{}])})
    assert load_counts(tmp_path) == load_counts(tmp_path / "annotations") == {("0.png", "cat"): 1}
    assert [load_counts(tmp_path, split=split)["0.png", "cat"] for split in splits] == list(splits.values())


def test_run_reports_unannotated_images(tmp_path, evaluate_served, capsys):
    run = evaluate_served(dataset=write_coco(tmp_path / "set", [{}])).run
    assert run.dataset.unannotated_image_count == 1
    assert "Zeros:    1 images with no annotation" in capsys.readouterr().err


@pytest.mark.parametrize("segmentation", [[SQUARE], SQUARE, [[20, 20, 10, 10]], np.reshape(SQUARE, (4, 2)).tolist()])
def test_polygon_formats_give_equal_masks(tmp_path, segmentation):
    mask = decode_mask(get_first_sample(load_sample_set(write_coco(tmp_path, [{"segmentation": segmentation}]))).mask)
    assert mask.sum() == mask[10:20, 10:20].sum() == 100


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("geometry", [{"segmentation": [SQUARE]}, {"bbox": [10, 10, 10, 10]}], ids=["mask", "points"])
def test_stored_coordinates_follow_exif_rotation(tmp_path, orientation, geometry):
    write_coco(tmp_path, [geometry])
    image, exif = Image.new("L", (60, 40)), Image.Exif()
    image.paste(255, (10, 10, 20, 20))
    for index, exif[0x0112] in enumerate([orientation, 6]):  # the second image shows that the tool ignores EXIF
        image.point(lambda value, index=index: value + index).save(tmp_path / "images" / f"{index}.png", exif=exif)
    expected = np.asarray(decode_image(tmp_path / "images" / "0.png").convert("L")) > 0
    sample = get_first_sample(load_sample_set(tmp_path))
    if sample.points:
        assert sample.points == [(np.argwhere(expected).mean(axis=0) + 0.5)[::-1].tolist()]
    else:
        assert np.array_equal(decode_mask(sample.mask), expected)


def test_upright_coordinates_are_not_rotated(tmp_path):
    write_coco(tmp_path, [{"bbox": [0, 0, 10, 4]}], [{"width": 40, "height": 60}])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (60, 40)).save(tmp_path / "images" / "0.png", exif=exif)
    assert get_first_sample(load_sample_set(tmp_path)).points == [[5, 2]]


@pytest.mark.parametrize(
    ("annotation", "image", "message"),
    [
        ({"segmentation": RUN_LENGTHS | {"counts": [5]}}, {}, "run lengths are not those of a 60×40 image"),
        ({"segmentation": [[1, 2, 3]]}, {}, "segmentation is invalid"),
        ({"segmentation": [[1, 2]]}, {}, "fewer than two corners"),
        ({"bbox": [1, 2]}, {}, r"bbox \[1, 2\]"),
        ({"bbox": [1, 2, 3, 4]}, {"width": 600}, "for a 600×40 image, and the image is 60×40"),
    ],
)
def test_invalid_geometry_fails_only_masks(tmp_path, annotation, image, message):
    samples = load_sample_set(write_coco(tmp_path, [annotation], [image]))
    assert (list(samples.rows["count"]), samples.has_masks) == ([1], False)
    with pytest.raises(UserError, match=f"cat in 0.png: .*{message}"):
        add_sam_masks(samples, "unused", "cpu")


def test_invalid_mask_file_fails_only_masks(tmp_path, evaluate):
    root = write_files(tmp_path / "set", {"a.png": 0, "metadata.csv": "file_name,count,mask\na.png,3,missing.png"})
    assert evaluate(dataset=root)[0].run.metrics.n == 1
    with pytest.raises(UserError, match=r"row 2: there is no file .*missing.png"):
        evaluate(dataset=root, reweight="mask")


@pytest.fixture
def coco(tmp_path):
    return custom_datasets.write_coco(tmp_path)


def edit_coco(coco, change):
    file = coco / "annotations" / "instances_val2017.json"
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
    return file


def test_coco_gives_counts_labels_and_masks(coco):
    samples = load_sample_set(coco)
    assert samples.rows[["file_name", "label", "count"]].to_numpy().tolist() == [
        ["1.png", "cat", 2],
        ["1.png", "dog", 1],
        ["2.png", "cat", 1],
    ]
    assert list(samples.source.left_out.values()) == [1, 1]  # the crowd, and the image with nothing marked
    cats, dog, box_sample = (
        sample
        for _, _, image_samples in samples.iter_by_image(samples.image_digests.notna())
        for sample in image_samples
    )
    expected = np.zeros((2, 40, 60), dtype=bool)
    expected[0, 10:30, 10:20] = expected[0, :5, 30:40] = expected[0, 35:, 50:] = expected[1, 5:15, 2:4] = True
    assert np.array_equal([decode_mask(cats.mask), decode_mask(dog.mask)], expected)
    assert (box_sample.mask, box_sample.points) == (None, [[20, 15]])
    assert load_sample_set(coco / "annotations" / "instances_val2017.json").fingerprint == samples.fingerprint
    # As Roboflow exports it.
    (coco / "annotations" / "instances_val2017.json").rename(coco / "val2017" / "_annotations.coco.json")
    assert load_sample_set(coco, split="val2017").fingerprint == samples.fingerprint


def test_unannotated_single_class_image_counts_zero(coco):
    edit_coco(coco, lambda content: content.update(annotations=content["annotations"][:1]))
    samples = load_sample_set(coco)
    assert (list(samples.rows["count"]), samples.has_masks) == ([1, 0, 0], True)


def test_compressed_rle_matches_pycocotools():
    expected = np.zeros((40, 60), dtype=bool)
    expected[5:38, 2:4] = expected[20:22, 3:9] = True
    assert np.array_equal(
        rasterize_segmentations([{"size": [40, 60], "counts": "e2Q170?QO`00000000To1"}], 40, 60), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("categories"), "lacks 'categories'"),
        (lambda content: content["images"].pop(0), "annotation 0 is of an image or a category that is not listed"),
        (lambda content: content["images"].append(content["images"][0]), "image id is given twice"),
        (lambda content: content["images"][0].update(file_name="9.png"), "9.png, the first image"),
        (lambda content: content["images"][1].update(file_name="9.png"), "cat in 9.png: there is no file"),
        (lambda content: content["annotations"][2].update(id=0), "different annotations of image 1 have the id 0"),
        (lambda content: content["categories"][0].update(name=None), "1.png .* has an empty class name"),
    ],
)
def test_invalid_coco_names_the_cause(coco, change, message):
    with pytest.raises(UserError, match=message):
        load_sample_set(edit_coco(coco, change))
