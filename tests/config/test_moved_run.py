import pytest

from cramming_sas import Interrupted, load_settings, pretrain
from cramming_sas.pretraining.trainer import Trainer


@pytest.mark.parametrize("out", ["null", "first"])
def test_moved_run_resumes_at_its_new_path(small_run_arguments, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    settings = load_settings(*small_run_arguments, f"out={out}")
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Trainer, "train_step", lambda *_: None)
        pretrain(settings)
    (config,) = tmp_path.rglob("config.yaml")
    assert load_settings(f"config={config}") == settings
    config.parent.rename("moved")
    assert pretrain(load_settings("config=moved/config.yaml"))["status"] == "finished"
    assert (tmp_path / "moved" / "model").exists() and not config.parent.exists()
