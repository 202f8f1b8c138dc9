"""benchmarks/study.yaml at a toy budget, and the result files that are committed from it."""

import json
import runpy
from pathlib import Path

from cramming_sas import compare, differences, table
from cramming_sas.report.curves import read_curves
from tests.config.test_sweep import list_runs

ROOT = Path(__file__).parent.parent
STUDY = "config=benchmarks/study.yaml"


def test_study_has_the_published_rows(monkeypatch):
    monkeypatch.chdir(ROOT)
    runs = {(run.block, run.recipe, run.seed) for run in list_runs(STUDY)}
    replicated = [("pre_ln", "fast"), ("sas", "fast"), ("sas_p", "fast"), ("sas_p", "fast_rtd")]
    single = {(block, "fast", 0) for block in ("parallel", "v_skipinit", "sas_p_no_norm")}
    assert runs == {(*row, seed) for row in replicated for seed in range(3)} | single


def test_collected_files_reproduce_the_table(small_run_arguments, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])
    pairs = [{"sentence_good": text[:20], "sentence_bad": text[:20][::-1], "linguistics_term": "a"} for text in texts]
    (blimp := tmp_path / "data/tasks/blimp").mkdir(parents=True)
    (blimp / "order.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs[:8]))
    study = tmp_path / "study"
    smaller = "budget=1ktok group.detection.budget=800tok seeds=[0] glue.tasks=[rte] glue.epochs=1"
    blocks = "group.main.blocks=[pre_ln] group.main.seeds=[0,1] group.single_seed.blocks=[parallel]"
    locations = "tasks=[benchmarks/tasks/blimp_sample.yaml]", f"out={study}"
    runs = compare(STUDY, *small_run_arguments, *smaller.split(), *blocks.split(), *locations)
    collected = tmp_path / "collected"
    runpy.run_path(str(ROOT / "benchmarks/collect_results.py"))["collect_results"](study, collected)

    assert table(collected, "json") == table(study, "json") and differences(collected) == differences(study)
    rows = json.loads(table(collected, "json"))
    assert [(row["pretraining_seeds"], "single seed" in row["notes"]) for row in rows] == [(2, False), *[(1, True)] * 2]
    assert all(row["blimp"] is not None and row["rte"] is not None for row in rows)
    log = read_curves(collected / runs[0].relative_to(study) / "metrics.jsonl")
    assert len(log.validations) == len(read_curves(runs[0] / "metrics.jsonl").validations) > 0
    files = [path for path in collected.rglob("*") if path.is_file()]
    assert [path for path in files if str(tmp_path.parent) in path.read_text()] == []
