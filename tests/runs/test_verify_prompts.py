"""`rescore --check` on a run whose prompt templates use a column that a public push redacts."""

from PIL import Image

from eval import evaluate_model
from eval.runs.hub import redact_run
from eval.runs.verify import check_runs


def test_check_accepts_redacted_custom_prompts(server, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    for name in ("red", "blue"):
        Image.new("RGB", (32, 32), name).save(directory / f"{name}.png")
    (directory / "metadata.csv").write_text("file_name,count,site\nred.png,1,north\nblue.png,2,south\n")
    options = {"base_url": server.url, "dataset": directory, "output_dir": tmp_path / "results"}
    [stored] = evaluate_model("org/served", prompts={"sited": "How many in the {site}?"}, **options)
    assert check_runs([stored.folder], str(directory)) == {stored.folder: []}

    run, rows, _ = redact_run(stored.run, stored.read_predictions())
    assert set(rows["question"]) == {"How many in the {site}?"}
    (stored.folder / "run.json").write_text(run.model_dump_json())
    rows.to_parquet(stored.folder / "predictions.parquet")
    assert check_runs([stored.folder], str(directory)) == {stored.folder: []}
