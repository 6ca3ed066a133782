"""`--prompts`: custom prompt templates on any dataset's images."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataset_builder import Design, build_dataset
from dataset_builder.questions import INSTRUCTION_WITHOUT_EXAMPLE
from eval import find_runs
from eval.config import RowSettings
from eval.data import prompts as templates
from eval.data.prompts import BUILT_IN_PROMPT_SETS, read_prompts
from eval.runs.hub import redact_run
from tests.helpers import custom_datasets
from tests.helpers.fake_server import get_request_question
from vlm_count.errors import UserError

PROMPTS_YAML = "plain: How many objects are there?\nnamed: Count the {object_color} {object_shape}s. Reply like {10}.\n"


@pytest.fixture
def directory(tmp_path):
    return custom_datasets.write_image_directory(tmp_path)


def load_with_prompts(dataset, prompts=None, **options):
    return custom_datasets.load_sample_set(dataset, prompts=prompts, **options)


def write_prompts(tmp_path, text):
    (tmp_path / "prompts.yaml").write_text(text)
    return str(tmp_path / "prompts.yaml")


def test_templates_are_sent_verbatim(evaluate_served, server, tmp_path):
    options = {"filters": {"factor": "object_color", "level": "red"}}
    custom = evaluate_served(prompts=write_prompts(tmp_path, PROMPTS_YAML), **options)
    expected_questions = ["How many objects are there?", "Count the red circles. Reply like {10}."]
    assert sorted(map(get_request_question, server.requests)) == sorted(expected_questions * 2)
    rows, default = custom.predictions, evaluate_served(**options)
    assert (list(rows["question"]), list(rows["prompt_level"])) == (expected_questions * 2, ["plain", "named"] * 2)
    assert custom.run.dataset.prompts == read_prompts(write_prompts(tmp_path, PROMPTS_YAML))
    assert (default.run.dataset.prompts, default.run.dataset.pictures) == (None, custom.run.dataset.pictures)
    assert default.run.dataset.fingerprint != custom.run.dataset.fingerprint
    assert set(default.predictions["image_id"]) == set(rows["image_id"])
    assert evaluate_served(prompts=custom.run.dataset.prompts, **options).folder == custom.folder
    assert str(tmp_path) not in (custom.folder / "run.json").read_text()


def test_image_is_batched_with_all_templates(dataset):
    samples = load_with_prompts(dataset, "paraphrases", limit=3)
    assert [len(image_samples) for _, _, image_samples in samples.iter_by_image(samples.image_digests.notna())] == [
        6
    ] * 3
    assert samples.has_masks


def test_image_fingerprint_covers_pixels_and_counts(directory):
    fingerprint = load_with_prompts(directory).image_fingerprint
    assert (
        load_with_prompts(directory, instruction="Digits.").image_fingerprint
        == load_with_prompts(directory, "paraphrases").image_fingerprint
        == fingerprint
    )
    assert load_with_prompts(directory, filters=["place=in"]).image_fingerprint != fingerprint
    (directory / "metadata.csv").write_text("file_name,count\nc.png,0\nb.png,12\na.png,7\n")
    assert load_with_prompts(directory).image_fingerprint == fingerprint
    (directory / "metadata.csv").write_text("file_name,count\nc.png,0\nb.png,7\na.png,12\n")
    assert load_with_prompts(directory).image_fingerprint != fingerprint


def test_built_in_levels_match_main_config(dataset):
    columns = ["id", "question", "prompt_level", "count"]
    from_prompt_set, instructed = (
        load_with_prompts(dataset, limit=30, **options).rows[columns].to_dict("list")
        for options in ({"prompts": "Ladder"}, {"instruction": INSTRUCTION_WITHOUT_EXAMPLE})
    )
    assert from_prompt_set == instructed


@pytest.mark.parametrize("name", sorted(BUILT_IN_PROMPT_SETS.keys() - {"ladder"}))
def test_built_in_sets_name_the_subject(name, dataset, directory, tmp_path):
    subjects = {dataset: "distinct objects", directory: "cats", custom_datasets.write_count_bench(tmp_path): "cats"}
    for path, subject in subjects.items():
        questions = load_with_prompts(path, name, filters=["count=4-7"], limit=1).rows["question"]
        assert len(questions) == len(read_prompts(name))
        assert all(subject in text and text.count("curly brackets") == 1 and "{" not in text for text in questions)
    assert name in RowSettings.model_fields["prompts"].description


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("eg.{10} or {} or \\boxed{}", None),
        ('As {"count": {"of": 3}} or {x, y}, 100% } {', None),
        ("{Label} { label }", "cats cats"),
        ("Say {{number}}, like {{10}}", "Say {number}, like {10}"),
        ("{{{place}}} {{at {place}!}}", "{in} {at in!}"),
        ("  Two\nlines ", None),
    ],
)
def test_braces_need_a_field_name(directory, template, expected):
    assert load_with_prompts(directory, {"mine": template}).rows["question"][0] == (expected or template)


@given(st.text("{}a1 ,"), st.text("{}a"))
def test_values_are_inserted_verbatim(text, value):
    assert templates.fill_template(templates.split_template("<{a}>"), {"a": value}) == f"<{value}>"
    parts = templates.split_template(text)
    assert len(parts) % 2 == 1
    assert "{{" in text or "a" in text or parts == [text]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Count the {lable}", "Did you mean 'label'"),
        ("Reply as {N}", r"double them: \{\{N\}\}"),
        ("{label.__class__}", "Unknown field"),
        ("{place!r:>9}", "Unknown field"),
        ("Is it {count}?", "tell the model the true count"),
        ("{count_bucket}", "tell the model the true count"),
        ("{caption}", "tell the model the true count"),
        ("{tag}", "tell the model the true count"),
        ("In the {place}", "1 bad row:\n  row 3: it has no place for the prompt 'mine'"),
    ],
)
def test_invalid_or_leaking_field_is_rejected(directory, template, message):
    rows = "a.png,7,cats,in,Seven cats,n007\nb.png,12,dogs,,twelve dogs,twelve_b.png\nc.png,0,cats,in,zero cats,n000\n"
    (directory / "metadata.csv").write_text(f"file_name,count,label,place,caption,tag\n{rows}")
    with pytest.raises(UserError, match=message):
        load_with_prompts(directory, {"mine": template})
    assert len(load_with_prompts(directory, {"mine": "In the {place}"}, filters=["label=cats"]).rows) == 2


def test_inexact_hint_is_not_a_leak(directory):
    (directory / "rows.jsonl").write_text(
        '{"image": "a.png", "count": 7, "hint": 7.0}\n{"image": "b.png", "count": 2, "hint": 2.5}'
    )
    questions = load_with_prompts(directory / "rows.jsonl", {"hinted": "Is it {hint}?"}).rows["question"]
    assert list(questions) == ["Is it 7?", "Is it 2.5?"]


def test_templates_replace_custom_prompt_levels(directory):
    rows = ["a.png,2,How many cats are there?,A", "a.png,2,How many dogs are in the photo?,A"]
    rows += ["a.png,2,Cats?,B", "a.png,2,Dogs?,B", "a.png,3,How many hats are worn?,A"]
    (directory / "metadata.csv").write_text("\n".join(["file_name,count,question,prompt_level", *rows]))
    samples = load_with_prompts(directory, {"x": "{label}!", "y": "{B} Think."}, filters=["count=2"])
    assert list(samples.rows["question"]) == ["cats!", "Cats? Think.", "dogs!", "Dogs? Think."]
    assert list(samples.rows["id"]) == ["row-1-x", "row-1-y", "row-2-x", "row-2-y"]
    with pytest.raises(UserError, match="row 6: it has no label"):
        load_with_prompts(directory, {"x": "{label}!"})
    with pytest.raises(UserError, match="A prompt tells them apart"):
        load_with_prompts(directory, {"x": "How many?"})


def test_prompt_level_filter_makes_run_incomplete(directory):
    assert load_with_prompts(directory, "think_then_count").is_complete
    samples = load_with_prompts(directory, "think-then-count", filters=["prompt_level=think"])
    assert (list(samples.rows["prompt_level"]), samples.is_complete) == (["think"] * 3, False)
    with pytest.raises(UserError, match="word for word"):
        load_with_prompts(directory, "paraphrases", instruction="Digits.")


def test_intended_escapes_are_kept(tmp_path):
    lines = [r"a: '{question} Use \boxed{}.' # quoted", r"b: Use \boxed{}.", r'c: "One.\nTwo:\tthree \\boxed{}"']
    assert read_prompts(write_prompts(tmp_path, "\n".join(lines))) == {
        "a": r"{question} Use \boxed{}.",
        "b": r"Use \boxed{}.",
        "c": "One.\nTwo:\tthree \\boxed{}",
    }
    with pytest.raises(UserError, match="raw string in Python"):
        read_prompts({"a": "Use \boxed{}."})


def test_yaml_scalars_stay_text(tmp_path):
    text = 'no: How many?  # the control\n010: "Count the # of: them"\nlong: |\n  One.\n  Two.\n'
    assert read_prompts(write_prompts(tmp_path, text)) == {
        "no": "How many?",
        "010": "Count the # of: them",
        "long": "One.\nTwo.",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map names to templates"),
        ("- How many?", "must map names to templates"),
        ("a: {question} Think.", "double quotes"),
        ("a: {question}", "a list or a mapping"),
        ("a: Answer: how many?", "double quotes"),
        ("a: Count the #8844ff dots.", "cuts the prompt 'a' off"),
        ("a: How many dots? # of dots only.", "cuts the prompt 'a' off .* drops '# of dots only.'"),
        ("a: How many dots?  # of dots only.\r\n", "cuts the prompt 'a' off"),
        ("a: How many\n  dots? Reply with the # alone.", "cuts the prompt 'a' off"),
        (r'a: "Put it in \boxed{}."', r"U\+0008 before 'oxed.*\\b is an escape sequence"),
        (r'a: "Put it in \text{}."', r"\\t is an escape sequence"),
        (r'a: "Put it in \frac{}{}."', r"\\f is an escape sequence"),
        (r'a: "Put it in \displaystyle."', "single quotes"),
        ("a:\nb: How many?", "has an empty template"),
        ("a: One?\na: Two?", "given again"),
        ("a b: One?\nA_B: Two?", "more than letter case"),
        pytest.param("".join(f"p{number}: How many?\n" for number in range(201)), "at most 200", id="many"),
    ],
)
def test_invalid_prompt_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_prompts(write_prompts(tmp_path, text))


def test_unknown_set_fails_before_model_lookup(command):
    code, _, error = command("--model", "no-such-model", "--prompts", "paraphrase")
    assert code == 1
    assert "Did you mean 'paraphrases'" in error


def test_push_redacts_private_field_values(evaluate_served, directory):
    (directory / "metadata.csv").write_text(custom_datasets.METADATA_CSV.replace(",in", ",ward-nine"))
    stored = evaluate_served(
        dataset=directory, limit=None, prompts={"open": "Count {label}.", "telling": "Count those at {Place}."}
    )
    run, rows, left_out = redact_run(stored.run, stored.predictions)
    assert list(rows["question"][:2]) == ["Count cats.", "Count those at {Place}."]
    assert list(rows["id"][:2]) == ["row-1-open", "row-1-telling"]
    assert "ward-nine" in stored.predictions.to_csv()
    assert "ward-nine" not in rows.to_csv() + run.model_dump_json()
    assert "your prompts" in left_out[-1]


def test_design_columns_are_template_fields(command, server, tmp_path):
    factors = {"object_size": [12, 20], "object_color": ["#8844ff"]}
    build_dataset(tmp_path / "mine", design=Design(name="sizes", canvas=192, counts="1-6", factors=factors), seed=77)
    prompts = write_prompts(tmp_path, "sized: Count the {object_color} {label}, {object_size} px across.")
    options_by_name = {"plain": [], "all": ["--config", "all"], "own": ["--prompts", prompts, "--limit", 15]}
    for name, options in options_by_name.items():
        server_options = ["--model", "m", "--base-url", server.url, "--output-dir", tmp_path / name]
        assert command(*server_options, "--dataset", tmp_path / "mine", *options)[0] == 0
    default, all_configs, custom = find_runs(tmp_path / name for name in options_by_name)
    assert (default.run.dataset.config, default.run.metrics.n, default.run.dataset) == (
        "sizes",
        24,
        all_configs.run.dataset,
    )
    assert custom.predictions.groupby("factor")["layout_id"].nunique().to_dict() == dict.fromkeys(
        ["baseline", *factors], 5
    )
    assert "Count the #8844ff circles, 32 px across." in set(custom.predictions["question"])
    public, _, left_out = redact_run(custom.run, custom.predictions)
    assert (public.dataset.build.seed, left_out) == (None, ["the seed"])
    with pytest.raises(UserError, match="Unknown config 'main'"):
        load_with_prompts(tmp_path / "mine", config="main")
