import copy
import dataclasses
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas import Settings, UserError, load_settings, prepare
from cramming_sas.config.validation import validate_settings

ASSIGNMENTS = {
    "recipe": "fast",
    "size": "tiny",
    "block": "pre_ln",
    "data": "codeparrot",
    "train.lr": 3e-3,  # the value that it already has
    "train.batch_size": 8192,
    "glue.lr": "0.5",
    "compile": False,
    "data.row_length": 512,
}


@given(st.lists(st.sampled_from(list(ASSIGNMENTS.items())), unique=True))
def test_assigning_settings_in_any_order_equals_passing_them(assignments):
    settings = load_settings("train.clip=3")
    sections = {"": settings, "train": settings.train, "glue": settings.glue, "data": settings.data}
    for key, value in assignments:
        section, _, name = key.rpartition(".")
        setattr(sections[section], name, value)
    expected = load_settings("train.clip=3", *(f"{key}={value}" for key, value in assignments))
    assert settings == expected == validate_settings(settings)
    assert sections["train"] == expected.train


def test_constructor_and_replace_apply_presets():
    expected = load_settings("recipe=fast", "seed=3")
    assert Settings(recipe="fast", seed=3) == dataclasses.replace(load_settings("seed=3"), recipe="fast") == expected


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_is_independent(duplicate):
    original = load_settings("train.clip=3")
    duplicate(original.train).lr = 0.5
    settings = duplicate(original)
    settings.train.lr = 3e-3
    settings.recipe = "fast"
    assert settings == load_settings("train.clip=3", "train.lr=3e-3", "recipe=fast")
    assert original == load_settings("train.clip=3")


def test_replaced_section_and_modified_list_survive_a_preset():
    settings = load_settings()
    settings.train = dataclasses.replace(settings.train, mask_rate=0.5)
    settings.glue.seeds.append(7)
    settings.recipe = "fast"
    assert settings == load_settings("recipe=fast", "train.mask_rate=0.5", "glue.seeds=[0,1,2,7]")


def test_values_may_conflict_between_assignments():
    settings = load_settings()
    settings.model.heads = 7
    with pytest.raises(UserError, match="does not divide"):
        validate_settings(settings)
    settings.model.width = 28
    assert validate_settings(settings) == load_settings("model.heads=7", "model.width=28")


def test_invalid_value_is_reported_by_the_command():
    settings = load_settings()
    settings.train.lr = -1
    with pytest.raises(UserError, match=r"train.lr=-1 is out of range"):
        prepare(settings)


def test_unknown_name_is_rejected_and_changes_nothing():
    settings = load_settings()
    with pytest.raises(UserError, match="Unknown recipe"):
        settings.recipe = "quick"
    with pytest.raises(UserError, match=r"Did you mean 'train.batch_size'"):
        settings.train.batchsize = 3
    assert validate_settings(settings) == settings == load_settings()
