"""Expanding `blocks`, `seeds`, `sweep.KEY=[...]` and `group.NAME.KEY` into the runs of `compare`.

A study is one grid of blocks, seeds and swept values, or several named groups, each of which is such a grid.
"""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, make_unknown_name_error
from ..storage.files import compute_fingerprint
from ..storage.schemas import JsonObject
from .blocks import BlockPreset, resolve_block
from .lists import parse_list
from .loading import resolve_settings
from .presets import select_section
from .reference import format_value
from .resolution import collect_explicit_values
from .schema import Settings, flatten_settings

MAX_COMBINATIONS = 2000
MAX_NAME_LENGTH = 200
DEFAULT_STUDY_DIRECTORY = "runs/compare"
FINETUNING_DIRECTORY = "finetuning"
REPORT_DIRECTORY = "report"
FINETUNING_PREFIXES = "glue.", "task.", "tasks"
# These have one value in a study.
STUDY_KEYS = "out", "config", "checkpoint", "init", "spread", "model.block", "push", "private"

type Axes = dict[str, list[Any]]


class Experiment(NamedTuple):
    pretraining: Settings
    finetunings: list[Settings]  # of the one pretrained model; empty if there is no task


class _GridPoint(NamedTuple):
    values: JsonObject
    swept_keys: list[str]  # those that affect pretraining
    finetuning_axes: Axes


def list_experiments(overrides: JsonObject) -> list[Experiment]:
    values = _collect_values(overrides)
    directory = _get_study_directory(values)
    grids = {name: _Grid(group_values) for name, group_values in _split_groups(values).items()}
    if (count := sum(grid.count_combinations() for grid in grids.values())) > MAX_COMBINATIONS:
        raise UserError(f"The sweep has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}. Remove values.")
    experiments = [_build_experiment(point, directory / name) for name, grid in grids.items() for point in grid]
    _check_distinct([experiment.pretraining for experiment in experiments])
    return experiments


def get_study_directory(overrides: JsonObject) -> Path:
    return _get_study_directory(_collect_values(overrides)).expanduser()


def _get_study_directory(values: JsonObject) -> Path:
    return Path(str(values.get("out") or DEFAULT_STUDY_DIRECTORY))


class _Grid:
    """Every combination of the seeds, the blocks and each block's swept values."""

    def __init__(self, values: JsonObject) -> None:
        sweep = select_section(values, "sweep.")
        values = _drop_section(values, "sweep.")
        values |= {f"{key}s": sweep.pop(key) for key in ("block", "seed") if key in sweep}
        common = resolve_settings(_drop_section(values, "per_block."))
        self.blocks = {argument: resolve_block(argument) for argument in common.blocks}
        _check_block_names(list(self.blocks.values()), [*values, *sweep])
        self.axes_by_block = {argument: _parse_axes(sweep, block) for argument, block in self.blocks.items()}
        self.seeds = common.seeds or [common.seed]
        # Explicit, because `checkpoint` would otherwise supply those of a finished run in the same directory.
        self.values = {"size": common.size, "recipe": common.recipe} | values

    def count_combinations(self) -> int:
        return len(self.seeds) * sum(math.prod(map(len, axes.values())) for axes in self.axes_by_block.values())

    def __iter__(self) -> Iterator[_GridPoint]:
        for seed, (argument, axes) in itertools.product(self.seeds, self.axes_by_block.items()):
            values = _apply_block_values(self.values, self.blocks[argument]) | {"block": argument, "seed": seed}
            finetuning_axes = {key: axis for key, axis in axes.items() if key.startswith(FINETUNING_PREFIXES)}
            for point in _list_points({key: axis for key, axis in axes.items() if key not in finetuning_axes}):
                yield _GridPoint(values | point, list(point), finetuning_axes)


def _drop_section(values: JsonObject, prefix: str) -> JsonObject:
    return {key: value for key, value in values.items() if not key.startswith(prefix)}


def _collect_values(overrides: JsonObject) -> JsonObject:
    """`block` means `blocks=[block]`. Either on the command line overrides either in the config file."""
    values = collect_explicit_values(overrides, reduce_stored=True)
    if unused := [key for key in ("model.block", "checkpoint", "init") if key in overrides]:
        raise UserError(f"compare pretrains each of blocks=[...], and does not use {unused[0]}=. Remove it.")
    values.pop("checkpoint", None)
    block = values.pop("block", None)
    source = values.pop("block_source", None)
    if block and "blocks" in values and ("block" in overrides) == ("blocks" in overrides):
        raise UserError(f"Both block={block} and blocks={format_value(values['blocks'])} are set. Remove one.")
    if block and "blocks" not in overrides:
        values["blocks"] = [block if "block" in overrides else source or block]
    return values


def _split_groups(values: JsonObject) -> dict[str, JsonObject]:
    """Return each group's values by its name. A study without groups is one group with an empty name."""
    groups: dict[str, JsonObject] = {}
    for group_key, value in select_section(values, "group.").items():
        name, _, key = group_key.partition(".")
        if not key or not re.fullmatch(r"\w[\w-]{0,63}", name) or name == REPORT_DIRECTORY:
            raise UserError(
                f"group.{group_key} must have the form group.NAME.KEY, where NAME has up to 64 letters, digits, _ "
                f"and -, and is not '{REPORT_DIRECTORY}'."
            )
        if key in STUDY_KEYS:
            raise UserError(f"{key}= has one value in a study. Remove group.{group_key}.")
        groups.setdefault(name, {})[key] = value
    shared_values = _drop_section(values, "group.")
    return {name: _merge_group(shared_values, group) for name, group in groups.items()} or {"": shared_values}


def _merge_group(shared_values: JsonObject, group: JsonObject) -> JsonObject:
    """A group's value of a setting replaces the shared one, whether either is a single value or a sweep."""

    def get_setting_name(key: str) -> str:
        name = key.removeprefix("sweep.")
        return {"blocks": "block", "seeds": "seed", "data": "data.preset"}.get(name, name)

    names = set(map(get_setting_name, group))
    merged = {key: value for key, value in shared_values.items() if get_setting_name(key) not in names} | group
    if "block" in merged:
        merged["blocks"] = [merged.pop("block")]
    return merged


def _check_block_names(blocks: list[BlockPreset], keys: list[str]) -> None:
    names = [block.lineage[-1] for block in blocks]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two of the blocks are named '{duplicates[0]}'. Give each its own name.")
    known_names = {name for block in blocks for name in block.lineage}
    for key in keys:
        if key.startswith("per_block.") and (name := key.split(".")[1]) not in known_names:
            raise make_unknown_name_error(f"block in {key}:", name, names)


def _apply_block_values(values: JsonObject, block: BlockPreset) -> JsonObject:
    merged = _drop_section(values, "per_block.")
    for name in block.lineage:
        merged |= select_section(values, f"per_block.{name}.")
    return merged


def _parse_axes(sweep: JsonObject, block: BlockPreset) -> Axes:
    axes = {}
    for key, text in sorted(_apply_block_values(sweep, block).items()):
        if key in (*STUDY_KEYS, "blocks", "seeds"):
            raise UserError(f"sweep.{key} cannot be swept. Remove it.")
        if not (axis := [None if item == "null" else item for item in parse_list(text)]):
            raise UserError(f"sweep.{key} needs at least one value.")
        axes["data.preset" if key == "data" else key] = axis
    return axes


def _list_points(axes: Axes) -> Iterator[JsonObject]:
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))


def _build_experiment(point: _GridPoint, directory: Path) -> Experiment:
    variants = [point.values | values for values in _list_points(point.finetuning_axes)]
    first = resolve_settings(variants[0])
    name_parts = first.block, _format_name(first, point.swept_keys), f"seed{first.seed}"
    run_path = directory / "-".join(filter(None, name_parts))
    pretraining = resolve_settings(variants[0] | {"out": str(run_path), "checkpoint": str(run_path)})
    finetunings = []
    for variant in variants:
        name = _format_name(resolve_settings(variant), list(point.finetuning_axes))
        out = run_path / FINETUNING_DIRECTORY / name if name else run_path
        finetunings.append(resolve_settings(variant | {"out": str(out), "checkpoint": str(run_path)}))
    _check_distinct(finetunings)
    return Experiment(pretraining, list(filter(_has_task, finetunings)))


def _has_task(settings: Settings) -> bool:
    return bool(settings.glue.tasks or settings.tasks or settings.task.has_data)


def _format_name(settings: Settings, keys: list[str]) -> str:
    """Use the parsed values, so that `1e-3` and `0.001` name one directory."""
    values = flatten_settings(settings)
    name = "-".join(f"{key}={format_value(values.get(key))}" for key in keys)
    safe_name = re.sub(r"[^\w.=+-]+", "_", name, flags=re.ASCII)[:MAX_NAME_LENGTH]
    return name if safe_name == name else f"{safe_name}-{compute_fingerprint(name)[:8]}"


def _check_distinct(runs: list[Settings]) -> None:
    seen = set()
    for settings in runs:
        if settings.out in seen:
            raise UserError(f"The sweep gives {settings.out} twice. Remove the duplicate value.")
        seen.add(settings.out)
