"""Formatting test-set predictions for the GLUE server."""

import logging

from ..storage.documents import TASK_RESULT
from ..storage.run_directory import RunDirectory
from ..tasks.glue import GLUE_TASKS
from ..tasks.task import DIAGNOSTIC_SPLIT, Task

logger = logging.getLogger(__name__)

FILE_STEMS = {"test_matched": "MNLI-m", "test_mismatched": "MNLI-mm", DIAGNOSTIC_SPLIT: "AX"}
TASKS_WITH_NAMED_LABELS = ("mnli", "qnli", "rte")


def format_submission_files(run: RunDirectory, seed: int) -> dict[str, str]:
    """Return the text of each file for which predictions are stored, by file name."""
    files = {}
    missing_names = []
    for task in GLUE_TASKS.values():
        path = run.get_task_result_path(task.name, seed)
        predictions = TASK_RESULT.read(path)["predictions"] if path.exists() else {}
        for split in task.test_splits:
            name = FILE_STEMS.get(split, task.title) + ".tsv"
            if split in predictions:
                lines = (f"{index}\t{_format_prediction(task, y)}\n" for index, y in enumerate(predictions[split]))
                files[name] = "index\tprediction\n" + "".join(lines)
            else:
                missing_names.append(name)
    if files and missing_names:
        logger.warning("The GLUE server requires all eleven files, and this zip lacks %s.", ", ".join(missing_names))
    return files


def _format_prediction(task: Task, prediction: float) -> str:
    if not task.labels:
        return f"{min(max(prediction, 0), 5):.3f}"
    return task.labels[int(prediction)] if task.name in TASKS_WITH_NAMED_LABELS else str(prediction)
