"""Small datasets in the formats that users supply, and shortcuts that load them."""

import json

import datasets

from eval.config import RowSettings
from eval.data.loader import load_samples
from tests.helpers.engine import create_image

METADATA_CSV = "file_name,count,label,place\na.png,7,cats,in\nb.png,12,dogs,out\nc.png,0,cats,in\n"


def load_sample_set(dataset, **options):
    """Load `dataset`, which is a path, a Hub id or an in-memory dataset, with the row `options`."""
    return load_samples(RowSettings(dataset=dataset if hasattr(dataset, "map") else str(dataset), **options))


def load_counts(dataset, **options):
    """Return the true count of each (file name, label) of `dataset`."""
    rows = load_sample_set(dataset, **options).rows
    return {(name, label): count for name, label, count in rows[["file_name", "label", "count"]].to_numpy()}


def write_image_directory(directory):
    photos = directory / "photos"
    photos.mkdir()
    for seed, name in enumerate("abc"):
        create_image((90 + 20 * seed, 70), seed).save(photos / f"{name}.png")
    (photos / "metadata.csv").write_text(METADATA_CSV)
    return photos


def write_count_bench(directory):
    rows = {"image": [create_image((80, 60), n) for n in range(3)], "question": ["How many cats are there?"] * 3}
    datasets.Dataset.from_dict(rows | {"number": [2, 9, 4], "text": ["a", "b", "c"]}).to_parquet(
        directory / "qa.parquet"
    )
    return directory / "qa.parquet"


def write_fsc147(directory):
    root = directory / "FSC147"
    (root / "images_384_VarV2").mkdir(parents=True)
    points = {"2.jpg": [[10.5, 20.0], [60.0, 40.0]], "3.jpg": [[30.0, 30.0]], "4.jpg": [[5.0, 5.0]] * 3}
    for seed, name in enumerate(points):
        create_image((96, 64), seed).save(root / "images_384_VarV2" / name)
    annotations = {
        name: {"H": 640, "W": 960, "ratio_h": 0.1, "points": image_points} for name, image_points in points.items()
    }
    (root / "annotation_FSC147_384.json").write_text(json.dumps(annotations))
    (root / "ImageClasses_FSC147.txt").write_text("2.jpg\tsea shells\n3.jpg\tcats\n4.jpg\tcats\n")
    (root / "Train_Test_Val_FSC_147.json").write_text(json.dumps({"test": ["2.jpg", "3.jpg"], "val": ["4.jpg"]}))
    return root


def write_files(root, contents):
    """Write each path: an integer seeds a 60×40 image, a string is the text, and anything else is saved as JSON."""
    for name, content in contents.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            create_image((60, 40), content).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8", newline="")
    return root


def write_coco(directory):
    """In 1.png: two cats as polygons, and a dog as run lengths. In 2.png: a cat as a box, and a crowd of dogs."""
    root = directory / "coco"
    (root / "val2017").mkdir(parents=True)
    (root / "annotations").mkdir()
    for number in (1, 2, 3):
        create_image((60, 40), number).save(root / "val2017" / f"{number}.png")
    dog = {"size": [40, 60], "counts": [85, 10, 30, 10, 2265]}
    annotations = [
        {"image_id": 1, "category_id": 7, "segmentation": [[10, 10, 20, 10, 20, 30, 10, 30]], "iscrowd": 0},
        {"image_id": 1, "category_id": 9, "segmentation": dog, "iscrowd": 0},
        {
            "image_id": 1,
            "category_id": 7,
            "segmentation": [[30, 0, 40, 0, 40, 5, 30, 5], [50, 35, 70, 35, 70, 50, 50, 50]],
        },
        {"image_id": 2, "category_id": 7, "segmentation": [], "bbox": [10, 10, 20, 10]},
        {"image_id": 2, "category_id": 9, "segmentation": dog, "iscrowd": 0},
        {"image_id": 2, "category_id": 9, "segmentation": dog, "iscrowd": 1},
    ]
    content = {
        "images": [{"id": number, "file_name": f"{number}.png", "width": 60, "height": 40} for number in (1, 2, 3)],
        "annotations": [{"id": number, **annotation} for number, annotation in enumerate(annotations)],
        "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}],
    }
    (root / "annotations" / "instances_val2017.json").write_text(json.dumps(content))
    return root
