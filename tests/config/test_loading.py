import pytest
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas import UserError, load_settings
from cramming_sas.config.lists import parse_list
from cramming_sas.config.presets import list_presets
from cramming_sas.config.reference import format_value
from cramming_sas.config.units import Amount, parse_amount
from cramming_sas.model.blocks import Block


def test_defaults_are_the_papers_protocol():
    settings = load_settings()
    assert (settings.model.block, settings.model.positions, settings.budget) == ("sas_p", "sinusoidal", "24h")
    assert settings.data.source == "monology/pile-uncopyrighted"
    assert settings.data.ascii and settings.data.filter and settings.data.curriculum


@pytest.mark.parametrize(
    ("block", "lr", "decay"),
    [
        ("pre_ln", 1e-3, 0.01),
        ("parallel", 1e-3, 0.01),
        ("v_skipinit", 1e-3, 0.1),
        ("sas", 3e-3, 0.1),
        ("sas_p", 3e-3, 0.1),
        ("sas_p_no_norm", 2e-3, 0.1),
    ],
)
def test_paper_recipe_sets_rates_by_block(block, lr, decay):
    train = load_settings(f"block={block}").train
    assert (train.lr, train.weight_decay) == (lr, decay)


def test_per_size_values_apply_and_can_be_overridden():
    rates = [load_settings("recipe=fast", f"size={size}").glue.lr for size in ("tiny", "small", "base")]
    assert rates[0] > rates[1] > rates[2] == load_settings().glue.lr
    assert load_settings("recipe=fast", "size=tiny", "glue.lr=0.5").glue.lr == 0.5


@pytest.mark.parametrize("size", list_presets("size"))
def test_fast_rtd_differs_from_fast_only_in_the_detection_weight(size):
    actual = load_settings("recipe=fast_rtd", f"size={size}")
    expected = load_settings("recipe=fast", f"size={size}", "train.detection_weight=20")
    assert (actual.model, actual.train, actual.glue) == (expected.model, expected.train, expected.glue)


def test_decoder_cannot_have_neighbours():
    with pytest.raises(UserError, match=r"model.neighbours must be 0 when model.causal=true, got 2"):
        load_settings("recipe=fast", "model.causal=true")


def test_every_block_has_a_preset():
    assert {load_settings(f"block={name}").model.block for name in list_presets("block")} == set(Block.registry)


def test_later_sources_override_earlier_ones(tmp_path):
    file = tmp_path / "own.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfsize: tiny\r\ncompile: false\r\nmodel:\r\n  layers: 3\r\ntrain: {lr: 5e-4, clip: 2}\r\n"
    )
    settings = load_settings("train.clip=3", f"config={file}")
    assert (settings.model.width, settings.model.layers, settings.train.lr, settings.train.clip) == (256, 3, 5e-4, 3)
    assert settings.compile == "false"


def test_block_and_model_block_must_agree():
    with pytest.raises(UserError, match="with block= alone"):
        load_settings("model.block=sas")


@pytest.mark.parametrize("override", ["block=pre_ln", "recipe=paper", "size=small", "data.row_length=256"])
def test_preset_applies_over_a_runs_config(finished_run, small_run_arguments, override):
    settings = load_settings(f"config={finished_run / 'config.yaml'}", override)
    assert settings == load_settings(*small_run_arguments, f"out={finished_run}", override)


def test_data_source_selects_the_text_preset():
    assert not load_settings("data.source=mine.txt").data.filter
    assert load_settings("data.source=mine.txt", "data=pile").data.filter


def test_strings_are_not_parsed_as_yaml():
    settings = load_settings("out=007", "data.source=a[12]/${x}*.txt", "glue.tasks=[rte, mrpc]", "glue.seeds=4")
    assert (settings.out, settings.data.source) == ("007", "a[12]/${x}*.txt")
    assert (settings.glue.tasks, settings.glue.seeds) == (["rte", "mrpc"], [4])


@pytest.mark.parametrize(
    ("text", "amount"),
    [("24h", (86400, "seconds")), ("1.5m", (90, "seconds")), ("500ktok", (5e5, "tokens")), ("5Btok", (5e9, "tokens"))],
)
def test_parse_amount(text, amount):
    assert parse_amount(text, "budget") == Amount(*amount)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("block=sasp", "Did you mean 'sas_p'"),
        ("recipe=quick", "Choose from: adapt, decoder, fast, fast_rtd, paper"),
        ("train.batchsize=3", "Did you mean 'train.batch_size'"),
        ("lr=3", "Did you mean 'train.lr' or 'glue.lr'"),
        ("zzz=3", r"^Unknown setting 'zzz'. Did you mean '\S+' or '\S+' or '\S+'\?$"),
        ("model=3", "Unknown setting 'model'"),
        ("train.betas=[0.9]", r"train.betas=\[0.9\] is not valid"),
        ("glue.seeds=[0,-1]", "out of range: expected 0 to 4294967295"),
        ("glue.max_train_rows=0", "out of range: expected 1 to"),
        ("model.values=sparse", "Choose from: dense, orthogonal"),
        ("model.heads=7", "does not divide"),
        ("budget=24", "needs a positive number and a unit"),
        ("budget=20M", "needs a positive number and a unit"),
        ("budget=0s", "needs a positive number and a unit"),
        ("save_every=often", "save_every=often"),
        ("data.tokens=1h", "not a number of tokens"),
        ("glue.tasks=[sst-2]", "Did you mean 'sst2'"),
        ("glue.seeds=[1,1]", "no duplicates"),
        ("glue.seeds=[a]", "glue.seeds"),
        ("train.lr=fast", "train.lr=fast is not valid"),
        ("train.lr=nan", "out of range"),
        ("seed=null", "seed"),
        ("precision=fp8", "Unknown precision"),
        ("micro_batch=0", "positive number of sequences"),
        ("config=nowhere.yaml", "Cannot read the settings file"),
        ("tiny", "key=value"),
        ("train.lr_hold=0.25", "must be below 1"),
        ("sweep.train.lr=[1,2]", "is for the compare command"),
        ("task.name=rte", "not be a GLUE task's"),
        ("task.name=../x", "letters, digits"),
        ("task.text_columns=[a,b,c]", "one or two columns"),
        ("task.name=topics", "task.train_file"),
        ("save_every=0tok", "not a number of tokens"),
    ],
)
def test_errors_name_their_cause(argument, message):
    with pytest.raises(UserError, match=message):
        load_settings(argument)


def test_longer_sequences_keep_the_tokens_per_batch():
    settings = load_settings("data.row_length=512")
    assert (settings.train.batch_size, settings.train.batch_step, settings.glue.max_length) == (2048, 16, 512)
    explicit = load_settings("data.row_length=512", "train.batch_size=100", "glue.max_length=64")
    assert (explicit.train.batch_size, explicit.glue.max_length) == (100, 64)


@given(st.lists(st.from_regex(r"[a-z'][a-z ,.']{0,8}[a-z]", fullmatch=True).filter(lambda text: text[0] != "'")))
def test_formatted_list_parses_back(items):
    assert parse_list(format_value(items)) == items
