"""What the report states about each run: the commands that reproduce it, its settings and its data."""

import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..config.blocks import BlockPreset
from ..config.presets import list_presets, load_preset, read_settings_file
from ..config.reference import describe_schema, format_value
from ..config.resolution import list_nondefault_values, load_presets
from ..config.units import format_count
from ..errors import UserError
from ..storage.documents import flatten_dict
from ..storage.model_sources import read_model_config
from ..storage.result_schemas import ResultSummary
from ..storage.run_directory import RunDirectory
from ..storage.schemas import JsonObject
from .grouping import GLUE_SUITE, get_suite
from .results import RunResults, is_third_party, is_trained
from .rows import Row

NON_PRETRAINING_PREFIXES = "glue.", "task", "blocks", "seeds", "checkpoint", "spread", "block_source", "size_source"
DATA_SOURCE_KEYS = "task.train_file", "task.validation_file", "glue.source"


class RunDescription(NamedTuple):
    label: str
    directory: str
    commands: list[str]
    data: list[str]
    settings: dict[str, str]


def describe_runs(rows: list[Row]) -> list[RunDescription]:
    # A directory's scores may be divided among several rows.
    by_path: dict[Path, tuple[Row, RunResults]] = {}
    for row, result in [(each, result) for each in rows for result in each.results]:
        _, merged = by_path.setdefault(result.directory.path, (row, replace(result, task_results=[])))
        merged.task_results += result.task_results
    descriptions = []
    for path, (row, result) in by_path.items():
        run = result.directory
        commands = []
        if result.summary and run.config_path.exists():
            commands.append(_format_pretraining_command(run, result.summary))
        settings = flatten_dict(result.summary["settings"]) if result.summary else {}
        if result.finetuning:
            commands += _format_scoring_commands(result)
            settings |= flatten_dict({"glue": result.finetuning["glue"]})
        settings |= flatten_dict({"version": result.summary.get("versions", {})}) if result.summary else {}
        formatted = {key: format_value(value) for key, value in settings.items() if value not in (None, "")}
        label = row.label if result.finetuning or row.trial_count == 0 else row.base_label
        descriptions.append(RunDescription(label, str(path), commands, _describe_data(result), formatted))
    return descriptions


def _format_command(name: str, values: JsonObject) -> str:
    return shlex.join(["cramming-sas", name, *(f"{key}={format_value(value)}" for key, value in values.items())])


def _format_pretraining_command(run: RunDirectory, summary: ResultSummary) -> str:
    """List the values that differ from the run's presets. A custom block's code is not run."""
    fallback = _format_command("pretrain", {"config": run.config_path})
    if is_third_party(summary):  # its defaults come from the model in `init`, which may not be at hand
        return fallback
    try:
        stored = read_settings_file(run.config_path)
        del stored["format"]
        name = stored["block"]
        source = stored.get("block_source")
        if name in list_presets("block"):
            block = BlockPreset([name], None, load_preset("block", name), {})
        else:
            block = BlockPreset(
                read_model_config(run.template_directory).get("block_lineage") or [name], source, {}, {}
            )
        values = list_nondefault_values(stored, block)
    except (UserError, KeyError):  # the file is damaged, or names a preset that this installation lacks
        return fallback
    values = {key: value for key, value in values.items() if not key.startswith(NON_PRETRAINING_PREFIXES)}
    sources = {"block": source or name, "size": stored.get("size_source") or stored["size"]}
    return _format_command("pretrain", values | sources | {"out": run.path})


def _format_scoring_commands(result: RunResults) -> list[str]:
    """Return one command for the GLUE tasks, and one for each task of the user's."""
    assert result.finetuning
    defaults = _load_finetuning_defaults(result.summary)
    suites = defaultdict(list)
    for each in result.task_results:
        suites[get_suite(each["task"])].append(each)
    commands = []
    for suite, task_results in suites.items():
        first = task_results[0]
        values = {"checkpoint": result.finetuning["name"]} | first.get("arguments", {})
        if suite == GLUE_SUITE:
            values["glue.tasks"] = sorted({each["task"] for each in task_results})
        name = "finetune" if suite == GLUE_SUITE or is_trained(first) else "evaluate"
        if name == "finetune":
            values["glue.seeds"] = sorted({each["seed"] for each in task_results})
            values |= {k: v for k, v in flatten_dict({"glue": first["settings"]}).items() if v != defaults.get(k)}
        if result.summary and result.summary["settings"]["model"]["code_hash"]:
            values["trust_remote_code"] = True
        commands.append(_format_command(name, values | {"out": result.directory.path}))
    return commands


def _load_finetuning_defaults(summary: ResultSummary | None) -> JsonObject:
    """Return the settings that `finetune` takes from a model's built-in presets, or else from the schema."""
    defaults = {key: info.default for key, info in describe_schema().items()}
    if summary is None:
        return defaults
    presets = {"size": summary["size"], "recipe": summary["recipe"]}
    values: JsonObject = {group: name for group, name in presets.items() if name in list_presets(group)}
    values["data.row_length"] = summary["settings"]["data"]["row_length"]
    return defaults | load_presets(values, BlockPreset([summary["block"]], None, {}, {}))


def _describe_data(result: RunResults) -> list[str]:
    lines = []
    if run := result.summary:
        amount = f"{format_count(run['tokens'])} tokens, {run.get('passes_over_data', 0):.3g} passes"
        lines.append(f"Pretraining: {run['source']}, {amount}, fingerprint {run['data_fingerprint']}")
    for name, each in {each["task"]: each for each in result.task_results}.items():
        data = each["data"]
        source = next(filter(None, map(each.get("arguments", {}).get, DATA_SOURCE_KEYS)), None)
        counts = (f"{count:,} {split} examples" for split, count in data["rows"].items())
        details = [source, "generated" * data["generated"], *counts, f"fingerprint {data['fingerprint']}"]
        if selection := each.get("selection"):
            held_out = f"{selection['rows']['held_out']:,} held-out training examples"
            details.append(f"lr {selection['lr']:g} and {selection['epochs']} epochs chosen on {held_out}")
        lines.append(f"{name}: {', '.join(filter(None, details))}")
    return lines
