import html
import json
import re
import shlex
import shutil
import tracemalloc

import pytest

from cramming_sas import UserError, load_settings, write_report
from cramming_sas.report.curves import Curves, read_curves, summarize_seeds
from tests.report.conftest import write_task_score


def test_page_is_self_contained_and_escapes_labels(write_run, finished_run, tmp_path):
    run = write_run("ours", [0.5, 0.6])
    shutil.copy(finished_run / "metrics.jsonl", run)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9')  # a run in progress
    write_run("<script>$\\frac$", [0.5, 0.7], pretrained=False)
    page = write_report(tmp_path, published=True)
    text = page.read_text()
    assert "&lt;script&gt;" in text and "<script" not in text and "SAS-P (published)" in text
    assert "too few seeds to tell; set seeds=[0,1]" in text
    names = {"loss", "schedule", "cost", "scores", "gains-1"}
    assert re.findall(r'(?:src|href)="([^,"]*)', text) == ["data:image/png;base64"] * len(names)
    for kind, magic in ("png", b"\x89PNG"), ("pdf", b"%PDF"):
        assert {path.stem for path in page.parent.glob(f"*.{kind}") if path.read_bytes().startswith(magic)} == names


def test_unrelated_index_html_is_not_overwritten(write_run, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        write_report(write_run("a", [0.5]), out=tmp_path)


def test_page_states_the_command_settings_and_data(finished_run, tmp_path):
    text = html.unescape(write_report(finished_run, tmp_path).read_text())
    _, command, *arguments = shlex.split(re.search("<pre>(.*?)</pre>", text)[1])
    rebuilt = load_settings(*arguments)
    stored = load_settings(f"config={finished_run / 'config.yaml'}")
    assert (command, rebuilt.model, rebuilt.train, rebuilt.data) == (
        "pretrain",
        stored.model,
        stored.train,
        stored.data,
    )
    assert "train.lr=0.003" in arguments and not any(each.startswith("train.muon_factor") for each in arguments)
    assert "<td>train.muon_factor</td><td>2.2</td>" in text and re.search(
        r"Pretraining: \S+text.jsonl, 8k tokens", text
    )


def test_long_log_is_reduced_in_bounded_memory(tmp_path):
    step = {"seconds": 1, "progress": 0.5, "loss": 2.0, "lr": 0.1, "batch_size": 8}
    with (tmp_path / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(step | {"tokens": i, "val_loss": i}) + "\n" for i in range(20_000))
    tracemalloc.start()
    curves = read_curves(tmp_path / "metrics.jsonl")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e6 and len(curves.means) <= 2000  # the parsed lines would take 15 MB
    assert {point["loss"] for point in curves.means} == {2.0} and curves.validations[-1]["val_loss"] == 19_999


def test_band_is_the_mean_and_range_over_seeds_until_each_ends():
    def make_log(loss, step_count):
        return Curves(
            [{"progress": step / 10, "tokens": 100 * step, "loss": loss} for step in range(1, step_count + 1)]
        )

    band = summarize_seeds([make_log(2, 10), make_log(3, 10), make_log(7, 4)], "tokens")
    assert [values[2] for values in band] == pytest.approx([300, 4, 2, 7])
    assert [values[-1] for values in band] == pytest.approx([1000, 2.5, 2, 3])


def test_stale_figures_are_removed_and_other_files_stay(write_run, tmp_path):
    runs = [write_run(f"lr{rate}", [], overrides={"train.lr": rate}) for rate in (1, 2)]
    directory = write_report(runs, tmp_path / "out").parent
    shutil.copy(directory / "sweep-train.lr.png", directory / "copy.png")
    (directory / "sweep-mine.png").write_bytes(b"mine")
    write_report(runs[0], directory)
    expected = {"index.html", "cost.png", "cost.pdf", "copy.png", "sweep-mine.png"}
    assert {path.name for path in directory.iterdir()} == expected


@pytest.mark.usefixtures("without_figures")
def test_page_breaks_a_task_down_by_its_other_metrics(write_run, tmp_path):
    for seed, score in enumerate([0.4, 0.6]):
        metrics = {"accuracy": 0.7, "accuracy/<b>islands": score}
        write_task_score(write_run(f"a{seed}", [0.5], seed=seed), "blimp", 0, metrics, settings={"epochs": 0})
    text = write_report(tmp_path).read_text()
    assert "<td>accuracy/&lt;b&gt;islands</td><td>50.0</td>" in text and "<pre>cramming-sas evaluate " in text
