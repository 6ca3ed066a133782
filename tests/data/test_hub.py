"""Public benchmarks and in-memory datasets, tested on small files with their schema."""

import io

import datasets
import pytest

from tests.helpers.custom_datasets import load_sample_set
from tests.helpers.engine import create_image
from tests.helpers.fake_hub import FakeRepo
from vlm_count.errors import UserError
from vlm_count.pixels import compute_pixel_digest

DEFAULT_INSTRUCTION = " Answer the count within curly brackets."
INSTRUCTED_QUESTION = "How many legs? Answer with a number in curly brackets, e.g., {9}."


def create_images(*seeds):
    return [create_image((40, 30), seed) for seed in seeds]


def has_images(samples, *seeds):
    return list(samples.image_digests) == [compute_pixel_digest(image) for image in create_images(*seeds)]


@pytest.fixture
def publish_dataset(hub):
    def add_repo(name, splits=("test",), **columns):
        stored = io.BytesIO()
        datasets.Dataset.from_dict(columns).to_parquet(stored)
        files = {f"data/{split}-00000-of-00001.parquet": stored.getvalue() for split in splits}
        # A card names the splits as the real one does: `datasets` would take "valid" for "validation".
        data_files = "".join(f"  - {{split: {split}, path: data/{split}-*}}\n" for split in splits)
        files["README.md"] = f"---\nconfigs:\n- config_name: default\n  data_files:\n{data_files}---\n".encode()
        hub.repos["dataset", name] = FakeRepo(commits=[files])
        return name

    return add_repo


def test_tallyqa_flattens_nested_questions(publish_dataset, evaluate_served):
    def make_qa(question, answer, is_simple=True):
        return {"question": question, "answer": answer, "is_simple": is_simple}

    nested = [
        [make_qa("Cats?", "2"), make_qa("Red cats?", "0", False)],
        [],
        [make_qa("Dogs?", "1"), make_qa("Hats?", "3"), make_qa("Hats?", "4")],
    ]
    name = publish_dataset("vikhyatk/tallyqa-test", image=create_images(0, 1, 2), qa=nested)
    samples = load_sample_set(name)
    assert list(samples.rows["question"]) == [
        f"{text}{DEFAULT_INSTRUCTION}" for text in ("Cats?", "Red cats?", "Dogs?")
    ]
    assert (list(samples.rows["count"]), samples.rows["layout_id"].nunique(), has_images(samples, 0, 0, 2)) == (
        [2, 0, 1],
        2,
        True,
    )
    run = evaluate_served(dataset=name, filters={"is_simple": True}, prompts="think-then-count").run
    assert (run.metrics.n, run.dataset.left_out) == (4, {"questions that the set gives two counts": 2})


def test_countqa_flattens_aligned_lists(publish_dataset):
    lists = {"questions": [["Cats?", "Dogs?"], ["Hats?"]], "answers": [["2", "5"], ["11"]], "objects": [["a"], []]}
    samples = load_sample_set(publish_dataset("Jayant-Sravan/CountQA", image=create_images(0, 1), **lists))
    assert (list(samples.rows["count"]), samples.rows["question"][1], has_images(samples, 0, 0, 1)) == (
        [2, 5, 11],
        f"Dogs?{DEFAULT_INSTRUCTION}",
        True,
    )


def test_pixmo_count_strips_placeholder(publish_dataset):
    columns = {"image": create_images(0), "question": ["<image>\nHow many cats?"], "answer": ["4"]}
    samples = load_sample_set(publish_dataset("kcz358/pixmo-count", ("validation", "test"), **columns))
    assert (list(samples.rows["question"]), list(samples.rows["count"])) == (
        [f"How many cats?{DEFAULT_INSTRUCTION}"],
        [4],
    )
    with pytest.raises(UserError, match="kcz358/pixmo-count is a copy with the images"):
        load_sample_set("allenai/pixmo-count")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_vlms_are_biased_groups_sizes(publish_dataset, version):
    names = [f"{stem}{size}.png" for stem in ("zebra_", "board_px", "flag_") for size in (384, 768, 1152)]
    columns = {"ground_truth": [*"555555", "Yes", "Yes", "No"], "expected_bias": ["4"] * 9, "topic": ["any"] * 9}
    ids = [f"animals-legs-00{n}-horse-notitle-{suffix}" for n in range(3) for suffix in ("q1-384", "q2-768", "q1-1152")]
    columns |= {"image": create_images(*range(9)), "prompt": [INSTRUCTED_QUESTION] * 9}
    columns |= {"image_path": names, "ID": names} if version == "v1" else {"ID": ids}
    name = publish_dataset("anvo25/vlms-are-biased", ("main", "original"), **columns)
    samples = load_sample_set(name)
    assert set(samples.rows["question"]) == {INSTRUCTED_QUESTION}
    assert list(samples.rows.groupby("layout_id", sort=False)["count"].agg(list)) == [[5] * 3, [5] * 3]
    assert samples.source.left_out == {"questions whose answer is not a count": 3}
    assert load_sample_set(name, limit=3).rows["layout_id"].nunique() == 1


def test_vlms_are_blind_reports_skipped_rows(publish_dataset, command, server, tmp_path):
    columns = {"task": ["Nested Squares", "Grid", "Grid", "Circled Letter"], "groundtruth": ["3", "3,4", "3,0", "e"]}
    name = publish_dataset(
        "XAI/vlmsareblind", ("valid",), image=create_images(0, 1, 2, 3), prompt=[INSTRUCTED_QUESTION] * 4, **columns
    )
    code, _, stderr = command("--model", "m", "--base-url", server.url, "--dataset", name, "--output-dir", tmp_path)
    assert (code, len(server.requests)) == (0, 1)
    assert "Left out: 3 questions whose answer is not a count" in stderr


def test_changed_schema_names_missing_column(publish_dataset):
    name = publish_dataset("kcz358/pixmo-count", image=create_images(0), question=["How many?"], total=[4])
    with pytest.raises(UserError, match="lacks the column 'answer', and has image, question, total"):
        load_sample_set(name)
    assert list(load_sample_set(name, columns={"count": "total"}).rows["count"]) == [4]


def test_in_memory_dataset_respects_selection(evaluate_served):
    rows = datasets.Dataset.from_dict(
        {"image": create_images(0, 1, 2, 3), "count": [5, 6, 7, 8], "label": [0, 1, 0, 1]}
    )
    rows = rows.cast_column("label", datasets.ClassLabel(names=["cats", "dogs"]))
    subset = rows.filter(lambda count: count > 5, input_columns="count").select([2, 0, 1]).with_format("numpy")
    samples = load_sample_set(subset)
    assert (list(samples.rows["count"]), list(samples.rows["label"])) == ([8, 6, 7], ["dogs", "dogs", "cats"])
    assert has_images(samples, 3, 1, 2)
    assert load_sample_set(datasets.DatasetDict(train=rows, test=subset)).fingerprint == samples.fingerprint
    assert evaluate_served(dataset=subset, limit=None).run.dataset.fingerprint == samples.fingerprint
    with pytest.raises(UserError, match="transform would not apply"):
        load_sample_set(rows.with_transform(lambda batch: batch))
    with pytest.raises(UserError, match="not a IterableDataset"):
        load_sample_set(rows.to_iterable_dataset())
