"""`diagnose` finds the known circuit of a synthetic model, and claims nothing more."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from eval import diagnose
from eval.analysis.diagnose import ablation
from eval.analysis.diagnose.estimates import score_best_guesses
from eval.analysis.diagnose.report import Diagnosis
from eval.analysis.diagnose.runner import DiagnosisRunner
from eval.stats.clusters import Clusters
from tests.helpers.synthetic_model import (
    COUNTS,
    HEAD,
    LAYER,
    create_synthetic_model,
    generate_patch_noise,
    measure_area_by_patch,
)
from tests.helpers.tiny_models import LAYERS, save_checkpoint
from vlm_count.errors import UserError

SMALL_OPTIONS = {"counts": COUNTS, "layouts": 2}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def diagnosis(tmp_path_factory):
    """The diagnosis of a model that counts correctly."""
    directory = tmp_path_factory.mktemp("diagnosis")
    result = diagnose(*create_synthetic_model(), out=directory, name="<b>synthetic</b>", **SMALL_OPTIONS)
    return SimpleNamespace(directory=directory, tables=result.tables, text=str(result))


def test_counting_head_ranks_first(diagnosis):
    assert diagnosis.tables["heads"].loc[0, ["layer", "head"]].tolist() == [LAYER, HEAD]
    knockouts = diagnosis.tables["knockouts"].groupby("knocked_out")["mrce"].max()
    assert (knockouts["none"], knockouts["random"], knockouts["top"] > 0.8) == (0, 0, True)
    assert f"the top head, head {HEAD} of layer {LAYER}" in diagnosis.text


def test_count_reaches_last_position_after_counting_layer(diagnosis):
    fractions = diagnosis.tables["patching"].pivot(index="layer", columns="group", values="share")
    after = [float(layer > LAYER) for layer in range(LAYERS)]
    assert list(fractions["last"]) == pytest.approx(after, abs=0.01)
    assert list(1 - fractions["objects"] - fractions["background"]) == pytest.approx(after, abs=0.01)
    assert (fractions["all"][0], fractions["own"][0]) == pytest.approx((1, 0), abs=1e-4)
    probes = pd.read_csv(diagnosis.directory / "probes.csv", keep_default_na=False, na_values={"mrce": ""})
    last = probes.query("site == 'last' and target == 'count' and method == 'regression' and factor == 'constant_area'")
    errors = last.groupby(["control", "layer"])["mrce"].mean()
    assert errors["", LAYER + 1] < 0.15 < 0.4 < min(errors["", 0], errors["shuffled", LAYER + 1])
    lens = diagnosis.tables["lens"].query("target == 'count'")
    assert list(lens["accuracy"] == 1) == [layer > LAYER for layer in range(LAYERS + 1)]
    assert "It is number" in diagnosis.text
    assert "nothing shows that the count is lost" in diagnosis.text


def test_report_is_self_contained_and_escaped(diagnosis):
    page = (diagnosis.directory / "report.html").read_text()
    assert "&lt;b&gt;synthetic" in page
    assert "<b>" not in page
    assert page.count('src="data:') == page.count("src=") == 4
    assert {file.stem for file in diagnosis.directory.glob("*.pdf")} == {"probes", "lens", "patching", "heads"}


def test_diagnose_reports_readout_failure(tmp_path, without_report):
    result = diagnose(*create_synthetic_model(has_readout=False), out=tmp_path, only="probes,blind", **SMALL_OPTIONS)
    assert "is lost on the way out" in str(result)
    assert "not shown to be better than both" in str(result)


def test_diagnose_distinguishes_area_from_number(tmp_path, without_report):
    result = str(diagnose(*create_synthetic_model(measure_area_by_patch), out=tmp_path, only="probes", **SMALL_OPTIONS))
    assert ("It follows the total area" in result, "It is number" in result) == (True, False)


def test_noise_model_gets_no_claims(tmp_path):
    _, probes, patching, heads, blind = diagnose(
        *create_synthetic_model(generate_patch_noise), out=tmp_path, **SMALL_OPTIONS
    ).findings
    assert probes.startswith("No probe is shown to beat")
    assert "patching cannot tell" in patching
    assert "no heads can be said to carry it" in heads
    assert "not shown to be better" in blind


def test_interrupted_diagnosis_resumes(command, checkpoint, tmp_path, monkeypatch):
    arguments = ["diagnose", "--model", checkpoint, "--counts", "1-8", "--only", "heads", "--max-new-tokens", 4]
    assert command(*arguments, "--out", tmp_path / "whole")[0] == 0
    stimulus_ids, run_requests = [], DiagnosisRunner.run_requests

    def interrupt_once(*arguments):
        for stimulus, outputs in run_requests(*arguments):
            stimulus_ids.append(stimulus.id)
            if len(stimulus_ids) == 12:
                raise KeyboardInterrupt
            yield stimulus, outputs

    monkeypatch.setattr(DiagnosisRunner, "run_requests", interrupt_once)
    assert command(*arguments, "--out", tmp_path / "stopped")[0] != 0
    assert command(*arguments, "--out", tmp_path / "stopped")[0] == 0
    assert len(stimulus_ids) == 8 + 8 + 1  # reply prefixes, ablations, and the interrupted stimulus
    tables = (pd.read_csv(tmp_path / name / "knockouts.csv") for name in ("whole", "stopped"))
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


def test_only_option_keeps_other_parts(checkpoint, tmp_path):
    options = {"out": tmp_path, "counts": "1-8", "layouts": 1, "max_new_tokens": 2, "system_prompt": "Be brief."}
    first = diagnose(checkpoint, only="heads", **options)
    knockouts = (tmp_path / "knockouts.csv").read_bytes()
    second = diagnose(checkpoint, only="blind", **options)
    assert (set(second.tables), second.findings[:1]) == ({"heads", "knockouts", "blind"}, first.findings)
    assert second.to_stored().method["system prompt"] == "Be brief."
    assert "Be brief." in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="holds results for heads that are not known to be from this model"):
        diagnose(checkpoint, only="blind", **options | {"system_prompt": "Be careful."})
    assert ((tmp_path / "knockouts.csv").read_bytes(), (tmp_path / "heads.pdf").exists()) == (knockouts, True)


def test_loaded_model_leaves_no_cache(tmp_path, monkeypatch):
    options = {"out": tmp_path, "only": "blind", "counts": "1-8", "layouts": 1}
    with monkeypatch.context() as patched:
        patched.setattr(Diagnosis, "save", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            diagnose(*create_synthetic_model(generate_patch_noise), **options)
    assert diagnose(*create_synthetic_model(), **options).tables["blind"].loc[0, "accuracy"] == 1


def test_best_guess_is_selected_per_metric():
    rows = pd.DataFrame({"count": range(1, 51), "layout_id": [f"{count}-0" for count in range(1, 51)]})
    errors = np.abs(np.arange(1, 101)[:, None] - np.arange(1, 51)) / np.arange(1, 51)  # [guesses, counts]
    errors_by_metric = score_best_guesses(rows)
    assert errors_by_metric["mrce"] == pytest.approx(errors.mean(axis=1).min())
    assert errors_by_metric["capped_mrce"] == pytest.approx(errors.clip(max=1).mean(axis=1).min())
    assert errors_by_metric["capped_mrce"] == pytest.approx(0.495, abs=1e-3)


@pytest.mark.parametrize(
    ("log_prob_change", "evidence_change", "expected"),
    [(0, 0, "cannot be told from"), (-1, 0, "may only favour common answers"), (-1, -1, "head 1 of layer 2")],
)
def test_head_finding_states_which_test_failed(log_prob_change, evidence_change, expected):
    rows, heads = pd.DataFrame({"layout_id": range(20), "count": 3}), [(2, 1), (0, 0)]
    ablations = [(ablation.NONE, 0), (ablation.TOP, 1), (ablation.RANDOM, 1)]
    log_probs, evidence = (np.tile([1.0, 1 + change, 1.0], (20, 1)) for change in (log_prob_change, evidence_change))
    table = ablation._build_ablation_table(heads, ablations, log_probs, np.ones((20, 3)), rows)
    assert expected in ablation._describe_ablations(heads, evidence, log_probs, table, Clusters.from_rows(rows))


def test_findings_quote_plotted_metric(diagnosis):
    baseline = diagnosis.tables["summary"].query("factor == 'baseline'").set_index("read_by")
    guess = baseline.loc["control: best single guess"]
    assert guess["mrce"] - guess["capped_mrce"] > 0.1
    assert f"the best single guess scores {guess['capped_mrce']:.2f}." in diagnosis.text
    assert diagnosis.text.count("MRCE") == diagnosis.text.count("capped MRCE")


def test_missing_image_tokens_fail_before_loading(command, tmp_path):
    save_checkpoint(tmp_path / "model", "mllama")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"not weights")
    code, _, error = command("diagnose", "--model", tmp_path / "model", "--out", tmp_path / "out")
    assert (code, "has no image tokens" in error, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "probs"}, "probes"),
        ({"counts": "1-5"}, "at least 8 counts"),
        ({"counts": "45-60"}, "from 1 to 50, got 51"),
        ({"layouts": 0}, "layouts must be between 1 and 100, got 0"),
        ({"base_url": "http://127.0.0.1:1"}, "base_url"),
    ],
)
def test_invalid_options_are_rejected(checkpoint, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        diagnose(checkpoint, out=tmp_path, **options)


def test_foreign_report_is_not_replaced(checkpoint, tmp_path):
    (tmp_path / "report.html").write_text("user content")
    with pytest.raises(UserError, match="that no diagnosis wrote"):
        diagnose(checkpoint, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "user content"
