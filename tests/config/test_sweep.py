from pathlib import Path

import pytest

from cramming_sas import UserError
from cramming_sas.config.loading import parse_overrides
from cramming_sas.config.sweep import list_experiments


def list_runs(*arguments):
    return [experiment.pretraining for experiment in list_experiments(parse_overrides(arguments))]


def test_sweep_is_the_product_of_settings_and_presets():
    runs = list_runs("blocks=[pre_ln,sas_p]", "sweep.recipe=[paper,fast]", "sweep.train.betas=[[0.9,0.98],[0.8,0.9]]")
    assert len({run.out for run in runs}) == 8 and [run.train.betas for run in runs[:2]] == [[0.9, 0.98], [0.8, 0.9]]
    assert [run.train.lr for run in runs[::2]] == [1e-3, 5e-3, 3e-3, 5e-3]  # each block's value in each recipe


def test_values_and_sweeps_for_one_block():
    runs = list_runs(
        "blocks=[pre_ln,sas]", "per_block.pre_ln.train.lr=0.5", "sweep.per_block.sas.model.beta_ff=[null,1]"
    )
    assert [(Path(run.out).name, run.train.lr, run.model.beta_ff) for run in runs] == [
        ("pre_ln-seed0", 0.5, None),
        ("sas-model.beta_ff=null-seed0", 3e-3, None),
        ("sas-model.beta_ff=1.0-seed0", 3e-3, 1),
    ]


def test_swept_paths_stay_inside_the_output_directory():
    runs = list_runs("block=sas", "sweep.data.source=[../a/b,../a_b]", "out=study")
    assert len({run.out for run in runs}) == 2 and {Path(run.out).parent for run in runs} == {Path("study")}


def test_config_file_selects_the_block_and_the_sweep(tmp_path, finished_run):
    (tmp_path / "study.yaml").write_text("block: sas\nsweep:\n  train.lr: [1e-3, 0.01]\n")
    config = f"config={tmp_path / 'study.yaml'}"
    assert [(run.model.block, run.train.lr) for run in list_runs(config)] == [("sas", 1e-3), ("sas", 0.01)]
    assert {run.model.block for run in list_runs(config, "blocks=[pre_ln]")} == {"pre_ln"}
    assert [run.block for run in list_runs(f"config={finished_run / 'config.yaml'}")] == ["sas_p"]


def test_groups_are_separate_grids_over_the_shared_values():
    shared = "blocks=[pre_ln,sas]", "seeds=[0,1]", "sweep.train.lr=[0.1]", "budget=2ktok", "out=study"
    extra = "group.extra.block=sas_p", "group.extra.seed=7", "group.extra.train.lr=0.5"
    runs = list_runs(*shared, "group.main.budget=1ktok", *extra)
    assert [(run.out, run.budget, run.train.lr) for run in runs] == [
        ("study/main/pre_ln-train.lr=0.1-seed0", "1ktok", 0.1),
        ("study/main/sas-train.lr=0.1-seed0", "1ktok", 0.1),
        ("study/main/pre_ln-train.lr=0.1-seed1", "1ktok", 0.1),
        ("study/main/sas-train.lr=0.1-seed1", "1ktok", 0.1),
        ("study/extra/sas_p-seed7", "2ktok", 0.5),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep.train.lrr=[1]", "Did you mean 'train.lr'"),
        ("sweep.train.lr=[1e-3,0.001]", "duplicate value"),
        ("sweep.glue.lr=[1e-3,0.001]", "duplicate value"),
        ("sweep.train.lr=[]", "at least one value"),
        ("sweep.train.lr=[1,-1]", "out of range"),
        ("sweep.out=[a,b]", "cannot be swept"),
        ("sweep.per_block.sasp.train.lr=[1]", "Did you mean 'sas_p'"),
        ("group.a=1", "group.NAME.KEY"),
        ("group.report.seed=1", "is not 'report'"),
        ("group.a.out=x", "one value in a study"),
        ("group.a.train.lrr=1", "Did you mean 'train.lr'"),
        ("block=sas blocks=[sas_p]", "Remove one"),
        (" ".join(f"sweep.train.{key}=[1,2,3,4,5,6,7,8]" for key in ("lr", "clip", "eps")), "2,560 combinations"),
    ],
)
def test_invalid_sweep_names_its_cause(arguments, message):
    with pytest.raises(UserError, match=message):
        list_runs(*arguments.split())
