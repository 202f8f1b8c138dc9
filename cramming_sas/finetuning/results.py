"""The results directory: what it records, and which new results may be added to it."""

import dataclasses
import logging
from pathlib import Path

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings
from ..config.sweep import FINETUNING_DIRECTORY
from ..errors import UserError
from ..storage.documents import FINETUNING_MANIFEST, TASK_RESULT, check_settings_match
from ..storage.model_sources import ModelSource, resolve_model
from ..storage.result_schemas import FinetuningManifest, TaskResult
from ..storage.run_directory import RunDirectory
from ..storage.schemas import JsonObject
from ..tasks.glue import GLUE_TASKS
from .data import TaskData
from .models import ModelFactory

logger = logging.getLogger(__name__)

SCORING_KEYS = "epochs", "max_length", "label_order"  # the `glue.*` settings that affect a score without training
VOCABULARY_SAMPLE_SIZE = 2000  # examples of each split
WARNING_UNKNOWN_FRACTION = 0.02
MAX_UNKNOWN_FRACTION = 0.3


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


def check_stored_results(run: RunDirectory, tasks: list[TaskData], factory: ModelFactory | None = None) -> None:
    """Reject stored results that the new ones would not be comparable with. The length limit needs `factory`.

    A task's seeds share all hyperparameters, GLUE's tasks do too, and all trained tasks share the protocol.
    """
    tasks_by_name = {data.task.name: data for data in tasks}
    stored_lengths = {}
    for path in run.list_task_result_paths():
        result = TASK_RESULT.read(path)
        name = result["task"]
        for data in tasks:
            stored = {key: result["settings"][key] for key in _list_shared_keys(result, data)}
            check_settings_match({"glue": stored}, {"glue": get_hyperparameters(data.glue)}, run.path)
        if name not in tasks_by_name:
            continue
        data = tasks_by_name[name]
        if data.leaked_count and "leaked_rows" not in result and result["data"] != data.describe_data():
            raise UserError(f"{path} was trained on other data, or on validation texts. Choose another out=.")
        check_settings_match({name: result["data"]}, {name: data.describe_data()}, run.path)
        if definition := result.get("definition"):
            stored = {"type": definition.get("type", data.task.type), "metric": definition["metrics"][0]}
            requested = {"type": data.task.type, "metric": data.task.metrics[0]}
            check_settings_match({"task": stored}, {"task": requested}, run.path)
            stored_lengths[name] = definition.get("max_length", result["settings"]["max_length"])
    for name, length in stored_lengths.items():
        if factory and not factory.is_equivalent_length(tasks_by_name[name], length):
            raise UserError(
                f"{name} in {run.path} was scored with at most {length} tokens. Set task.max_length={length}, "
                "or choose another out=."
            )


def _list_shared_keys(result: TaskResult, data: TaskData) -> list[str]:
    stored = result["settings"]
    is_trained = stored["epochs"] and data.glue.epochs
    if result["task"] == data.task.name or (result["task"] in GLUE_TASKS and data.task.name in GLUE_TASKS):
        return list(stored) if is_trained else [key for key in SCORING_KEYS if key in stored]
    return ["protocol"] if is_trained else []


def _check_vocabulary(factory: ModelFactory, data: TaskData) -> None:
    tokenizer = factory.build_tokenizer(data)
    for name, examples in data.splits.items():
        sample = examples.texts[:: len(examples.texts) // VOCABULARY_SAMPLE_SIZE + 1]
        if not (texts := [(text,) for texts in sample for text in texts]):
            continue
        fraction = tokenizer.compute_unknown_fraction(tokenizer.tokenize_texts(texts))
        message = f"{fraction:.0%} of the tokens of {data.task.title} ({name}) are {tokenizer.tokenizer.unk_token}"
        if fraction > MAX_UNKNOWN_FRACTION:
            raise UserError(
                f"{message}, because the vocabulary of {factory.name} lacks their characters. Pass a model that was "
                "pretrained on such text, or check task.text_columns."
            )
        if fraction > WARNING_UNKNOWN_FRACTION:
            logger.warning("%s. The model cannot tell those words apart.", message)


def initialize_results(run: RunDirectory, factory: ModelFactory, tasks: list[TaskData]) -> str:
    """Check the model against the tasks and the stored results, and record it. Return the weights' hash."""
    source = factory.source
    check_stored_results(run, tasks, factory)
    for data in tasks:
        factory.build_tokenizer(data)  # rejects a length that the model does not accept
        if data.task.name not in GLUE_TASKS:
            _check_vocabulary(factory, data)
        if data.glue.epochs:
            factory.build_config(data.task_type, data.glue)
        else:
            factory.build_model(data.task_type, data.glue)  # rejects a head that does not fit
    weights, parameter_count = factory.fingerprint_encoder()
    results = list(map(TASK_RESULT.read, run.list_task_result_paths()))
    glue = next((data.glue for data in tasks if data.glue.epochs), tasks[0].glue)
    if results and run.finetuning_manifest_path.exists():
        stored = FINETUNING_MANIFEST.read(run.finetuning_manifest_path)
        check_settings_match({"weights": stored["weights"]}, {"weights": weights}, run.path)
        if not glue.epochs or any(result["settings"]["epochs"] for result in results):
            return weights
    for result in results:  # the manifest may have been removed, and is rebuilt
        check_settings_match({"weights": result.get("weights", weights)}, {"weights": weights}, run.path)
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
