"""Resolving `checkpoint=` and `init=` to a model directory or a Hub name, without importing torch."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple, cast

from ..errors import UserError
from .documents import CHECKPOINT_MANIFEST, RUN_SUMMARY, TASK_RESULT
from .files import compute_sha256, describe_checksum_mismatch, lock_directory, write_atomically
from .hub import is_hub_name
from .result_schemas import ResultSummary, TaskResult
from .run_directory import CHECKPOINT_MANIFEST_FILE, RunDirectory
from .schemas import JsonObject

MODEL_TYPES = "cramming_sas", "cramming_sas_custom_block"
WEIGHTS_FILE = "model.safetensors"
SNAPSHOTS_DIRECTORY = "snapshots"
SNAPSHOT_SUMMARY_FILE = "snapshot.json"


class ModelSource(NamedTuple):
    path: Path  # a model directory, or a Hub name
    run: RunDirectory | None = None  # where its scores go by default
    summary: ResultSummary | None = None
    pending_checkpoint: Path | None = None  # a training checkpoint that `save_snapshot` has yet to copy to `path`

    @property
    def config_directory(self) -> Path:
        if self.pending_checkpoint:
            return RunDirectory(self.pending_checkpoint.parents[1]).template_directory
        return self.path


def resolve_local_model(name: str, key: str) -> ModelSource:
    """`name`, the value of the setting `key`, is a model directory or a finished run."""
    path = Path(name).expanduser()
    if not path.is_dir():
        raise UserError(f"{key}={name} is not a directory. Check the path of the run or the model.")
    if (path / CHECKPOINT_MANIFEST_FILE).exists():
        raise UserError(f"{key}={name} is a training checkpoint. Convert it to a model with `cramming-sas export`.")
    if (path / SNAPSHOT_SUMMARY_FILE).exists():
        return ModelSource(
            path, RunDirectory(path), cast(ResultSummary, RUN_SUMMARY.read(path / SNAPSHOT_SUMMARY_FILE))
        )
    parent = RunDirectory(path.resolve().parent)
    run = parent if path.resolve() == parent.model_directory else RunDirectory(path)
    if not run.summary_path.exists():
        if run.path == path and run.config_path.exists() and run.template_directory.exists():
            raise UserError(describe_missing_summary(run))
        return ModelSource(path)
    summary = cast(ResultSummary, run.read_summary())
    if (status := summary["status"]) != "finished":
        raise UserError(f"The run in {run.path} is {status}, so it has no model. Finish it, or export a checkpoint.")
    return ModelSource(run.model_directory, run, summary)


def describe_missing_summary(run: RunDirectory) -> str:
    return f"{run.summary_path} is missing. Run the command that pretrained {run.path} again, to rebuild it."


def resolve_model(checkpoint: str | None) -> ModelSource:
    """Resolve `checkpoint=`, which may also be a training checkpoint, an unfinished run or on the Hub."""
    if not checkpoint:
        raise UserError("This command requires checkpoint=: a run directory, a model directory or a Hub model.")
    if is_hub_name(checkpoint):
        return ModelSource(Path(checkpoint))
    path = Path(checkpoint).expanduser()
    if RunDirectory(path).summary_path.exists() and RunDirectory(path).read_summary()["status"] != "finished":
        path = get_latest_checkpoint(RunDirectory(path))
    if (path / CHECKPOINT_MANIFEST_FILE).exists():
        path = path.resolve()
    if path.parent == RunDirectory(path.parent.parent).checkpoints_directory:
        snapshot_path = path.parent.parent / SNAPSHOTS_DIRECTORY / path.name
        if snapshot_path.exists():  # training may have deleted the checkpoint since
            return resolve_local_model(str(snapshot_path), "checkpoint")
        if (path / CHECKPOINT_MANIFEST_FILE).exists():
            return ModelSource(snapshot_path, RunDirectory(snapshot_path), pending_checkpoint=path)
    if not path.is_dir():
        raise UserError(f"checkpoint={checkpoint} is not a directory, nor a Hub name of the form owner/model.")
    return resolve_local_model(checkpoint, "checkpoint")


def get_latest_checkpoint(run: RunDirectory) -> Path:
    """A diverged run has no default checkpoint, because its latest may be damaged by the divergence."""
    status = run.read_summary()["status"]
    paths = list(map(run.get_checkpoint_directory, run.list_checkpoint_steps()))
    if status == "diverged" or not paths:
        names = ", ".join(path.name for path in paths) or "none yet"
        raise UserError(f"The run in {run.path} is {status}. Pass one of {run.checkpoints_directory}: {names}.")
    return paths[-1]


def save_snapshot(source: ModelSource) -> ModelSource:
    """Copy a pending checkpoint's weights to a model directory in the run, since training deletes old checkpoints."""
    if source.pending_checkpoint is None:
        return source
    with lock_directory(source.path.parent, blocking=True):
        if not source.path.exists():
            convert_checkpoint(source.pending_checkpoint, source.path)
    return resolve_local_model(str(source.path), "checkpoint")


def convert_checkpoint(checkpoint: Path, target: Path) -> ModelSource:
    """Write a training checkpoint as a model directory, with the run's summary as of its step."""
    checksums = CHECKPOINT_MANIFEST.read(checkpoint / CHECKPOINT_MANIFEST_FILE)["sha256"]
    for name in WEIGHTS_FILE, "state.json":
        if (actual := compute_sha256(checkpoint / name)) != checksums[name]:
            cause = describe_checksum_mismatch(checkpoint / name, checksums[name], actual)
            raise UserError(f"The checkpoint {checkpoint} is corrupt. {cause} Pass another.")
    run = RunDirectory(checkpoint.parents[1])
    state = json.loads((checkpoint / "state.json").read_bytes())
    summary: JsonObject = dict(run.read_summary())
    if summary["status"] != "finished" or summary["steps"] != state["step"]:
        passes_per_token = summary.get("passes_over_data", 0) / max(summary["tokens"], 1)
        summary |= {key: state[key] for key in ("tokens", "seconds", "val_loss", "rollbacks")}
        summary |= {
            "status": "unfinished",
            "steps": state["step"],
            "passes_over_data": passes_per_token * state["tokens"],
        }
        summary |= {"checkpoint_step": state["step"], "checkpoint_progress": state["progress"]}
    with write_atomically(target) as directory:
        shutil.copytree(run.template_directory, directory)
        shutil.copyfile(checkpoint / WEIGHTS_FILE, directory / WEIGHTS_FILE)
        RUN_SUMMARY.write(directory / SNAPSHOT_SUMMARY_FILE, cast(ResultSummary, summary))
    return resolve_local_model(str(target), "checkpoint")


def read_kept_result(source: ModelSource) -> TaskResult | None:
    """Return the result of a fine-tuned model that is still in its results directory."""
    path = source.path.resolve()
    result_path = path.with_name(f"{path.name}.json")
    return TASK_RESULT.read(result_path) if result_path.match("glue/*/seed*.json") and result_path.exists() else None


def count_all_tokens(summary: ResultSummary) -> int | None:
    """Include the models that the run continues. Return None if their count is unknown."""
    if not summary["settings"]["init"]:
        return summary["tokens"]
    origin = summary.get("origin")
    return None if not origin or origin["tokens"] is None else origin["tokens"] + summary["tokens"]


def read_model_config(directory: Path) -> JsonObject:
    """Read config.json, and reject any model type but ours."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{directory} is not a model directory: {error}") from None
    if not isinstance(config, dict) or config.get("model_type") not in MODEL_TYPES:
        raise UserError(f"{directory} does not have model_type=cramming_sas, which this command requires.")
    return config
