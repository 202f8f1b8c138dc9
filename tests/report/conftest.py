import pytest

from cramming_sas.storage.documents import FINETUNING_MANIFEST, RUN_SUMMARY, TASK_RESULT
from cramming_sas.tasks.glue import AVERAGED_TASKS
from tests.helpers import read_json, write_score


@pytest.fixture
def write_run(tmp_path, finished_run):
    """Write a run with made-up scores: `values[seed]` on every task."""

    def write(name, values, block="sas_p", seed=0, lr=1e-4, pretrained=True, overrides=None, **summary_changes):
        directory = tmp_path / name
        summary = read_json(finished_run / "summary.json")
        summary["settings"] |= {"seed": seed, "model": summary["settings"]["model"] | {"block": block}}
        for key, value in (overrides or {}).items():
            section, _, setting_name = key.rpartition(".")
            (summary["settings"][section] if section else summary["settings"])[setting_name] = value
        summary |= {"block": block, "tokens_per_second": 1000, "unigram_loss": 7.0} | summary_changes
        if pretrained:
            RUN_SUMMARY.write(directory / "summary.json", summary)
        if values:
            model = {"name": name, "parameters": 5, "weights": name, "glue": {"lr": lr}}
            FINETUNING_MANIFEST.write(
                directory / "glue/model.json", model | {"pretraining": summary if pretrained else None}
            )
        for finetuning_seed, value in enumerate(values):
            for task in AVERAGED_TASKS:
                write_score(directory, task, finetuning_seed, value)
        return directory

    return write


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])


def write_task_score(directory, name, seed, metrics, **fields):
    """Write a made-up score on a user's task. The first of `metrics` is the reported one."""
    data = {"rows": {"train": 2000, "validation": 50}, "fingerprint": name, "generated": False}
    definition = {"text_columns": ["text"], "labels": ["a", "b"], "metrics": list(metrics)}
    result = {"task": name, "seed": seed, "status": "finished", "metrics": {"validation": metrics}, "predictions": {}}
    result |= {"data": data, "definition": definition, "settings": {}} | fields
    TASK_RESULT.write(directory / "glue" / name / f"seed{seed}.json", result)
