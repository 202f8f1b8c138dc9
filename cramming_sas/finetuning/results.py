"""The results directory: what it records, and which new results may be added to it."""

import dataclasses
from pathlib import Path

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings
from ..config.sweep import FINETUNING_DIRECTORY
from ..errors import UserError
from ..storage.documents import FINETUNING_MANIFEST, TASK_RESULT, check_settings_match
from ..storage.model_sources import ModelSource, resolve_model
from ..storage.result_schemas import FinetuningManifest
from ..storage.run_directory import RunDirectory
from ..storage.schemas import JsonObject
from .classifier import ClassifierFactory
from .data import TaskData


def get_results_directory(settings: Settings, source: ModelSource | None = None) -> RunDirectory:
    """Return `out`, or else the model's run directory, or else a directory named after the model."""
    source = source or resolve_model(settings.checkpoint)
    default = source.run.path if source.run else Path("runs", source.path.name)
    if settings.glue.protocol != "cramming":  # beside the default protocol's scores
        default = default / FINETUNING_DIRECTORY / f"glue.protocol={settings.glue.protocol}"
    return RunDirectory(Path(settings.out or default).expanduser())


def get_hyperparameters(glue: GlueSettings) -> JsonObject:
    """Return the settings that determine a score, apart from the data, the task and the seed."""
    excluded = "source", "tasks", "seeds", "keep", "test"
    return {key: value for key, value in dataclasses.asdict(glue).items() if key not in excluded}


def check_stored_results(run: RunDirectory, glue: GlueSettings, tasks: list[TaskData]) -> None:
    """Reject results with other hyperparameters or data, or without the outputs that `glue` requests."""
    tasks_by_name = {data.task.name: data for data in tasks}
    for path in run.list_task_result_paths():
        result = TASK_RESULT.read(path)
        check_settings_match({"glue": result["settings"]}, {"glue": get_hyperparameters(glue)}, run.path)
        if (data := tasks_by_name.get(name := result["task"])) is None:
            continue
        check_settings_match({name: result["data"]}, {name: data.describe_data()}, run.path)
        if "definition" in result:
            stored, requested = result["definition"]["metrics"][0], data.task.metrics[0]
            check_settings_match({"task.metric": stored}, {"task.metric": requested}, run.path)
        if result["seed"] in glue.seeds and result["status"] != "diverged":
            lacks_test_splits = data.splits.keys() - {"train"} - result["predictions"].keys()
            lacks_model = glue.keep and not run.get_finetuned_model_directory(name, result["seed"]).exists()
            if lacks_test_splits or lacks_model:
                key = "glue.test" if lacks_test_splits else "glue.keep"
                raise UserError(f"{path} was computed without {key}=true, and is not recomputed. Choose another out=.")


def initialize_results(run: RunDirectory, factory: ClassifierFactory, tasks: list[TaskData]) -> str:
    """Record the model and hyperparameters, or check that the stored results match them. Return the weights' hash."""
    glue, source = factory.glue, factory.source
    check_stored_results(run, glue, tasks)
    weights, parameter_count = factory.fingerprint_encoder(tasks[0].task)
    if not glue.epochs:
        for data in tasks:
            factory.build_classifier(data.task)  # rejects a head that does not fit, before any score is stored
    result_paths = run.list_task_result_paths()
    if result_paths and run.finetuning_manifest_path.exists():
        stored_weights = FINETUNING_MANIFEST.read(run.finetuning_manifest_path)["weights"]
        check_settings_match({"weights": stored_weights}, {"weights": weights}, run.path)
        return weights
    for path in result_paths:  # the manifest was removed, and is rebuilt
        check_settings_match(
            {"weights": TASK_RESULT.read(path).get("weights", weights)}, {"weights": weights}, run.path
        )
    if run.summary_path.exists() and not (source.run and run.path.samefile(source.run.path)):
        raise UserError(f"{run.path} contains another model's pretraining run. Choose another out=.")
    manifest = FinetuningManifest(
        name=factory.name,
        parameters=parameter_count,
        weights=weights,
        glue=get_hyperparameters(glue),
        pretraining=source.summary,
    )
    FINETUNING_MANIFEST.write(run.finetuning_manifest_path, manifest)
    return weights
