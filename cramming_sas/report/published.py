"""Published dev-set results.

The blocks: He and Hofmann, "Simplifying Transformer Blocks" (ICLR 2024), Tables 1 and 2, after 24 hours on one
RTX 2080 Ti. BERT: as reported by Geiping and Goldstein, "Cramming" (ICML 2023). The tuned rows: Warner et al.,
"Smarter, Better, Faster, Longer" (ACL 2025), Table 5, which takes BERT's and MosaicBERT's from Portes et al. (2023).
"""

from ..tasks.glue import AVERAGED_TASKS
from ..tasks.protocols import TRANSFER_SOURCE_JOB, TRANSFER_TASKS
from .flags import ResultFlag
from .protocols import TUNED
from .rows import Row, ScoredTask, TaskCell
from .task_cells import describe_protocol

# Name, GLUE, its deviation, millions of parameters, speed, and the nine scores in the table's order.
_RESULTS = [
    ("Pre-LN", 78.9, 0.7, 120, 1.00, [81.2, 81.6, 89.9, 87.6, 56.3, 88.9, 87.1, 88.3, 49.4]),
    ("Parallel", 78.5, 0.6, 120, 1.05, [80.8, 80.9, 91.0, 87.5, 54.9, 88.0, 87.0, 87.3, 49.0]),
    ("V-SkipInit", 78.0, 0.3, 120, 0.95, [79.7, 80.4, 90.4, 85.1, 54.4, 87.0, 86.2, 87.9, 51.5]),
    ("SAS", 78.4, 0.8, 101, 1.09, [79.7, 80.1, 90.3, 84.7, 58.4, 87.5, 86.8, 87.5, 50.6]),
    ("SAS-P", 78.3, 0.4, 101, 1.16, [79.5, 79.4, 90.8, 85.2, 59.1, 87.5, 86.5, 86.0, 50.5]),
    ("SAS-P, no norm", None, None, 101, 1.20, []),
    ("BERT-base-uncased", 80.9, None, 110, None, [83.2, 83.4, 91.9, 86.7, 59.2, 90.6, 87.7, 89.3, 56.5]),
]
# Name, GLUE, millions of parameters, and the eight scores in the table's order. The source gives one score for MNLI.
_TUNED_RESULTS = [
    ("BERT-base-uncased", 84.7, 110, [85.4, 93.1, 89.4, 78.2, 91.6, 91.4, 89.5, 59.0]),
    ("MosaicBERT-base", 85.4, 137, [85.6, 93.5, 90.3, 83.0, 91.4, 92.0, 89.0, 58.2]),
    ("ModernBERT-base", 88.4, 149, [89.1, 96.0, 91.8, 87.4, 93.9, 92.1, 92.2, 65.1]),
]


def build_published_rows() -> list[Row]:
    rows = []
    for name, glue, deviation, millions, speed, scores in _RESULTS:
        row = Row(name, glue=glue, deviation=deviation, parameter_count=millions * 10**6, relative_speed=speed)
        remaining_scores = iter(scores)
        for task in [ScoredTask.from_glue(each.name) for each in AVERAGED_TASKS if scores]:
            row.tasks[task.name] = TaskCell(task, [next(remaining_scores) for _ in task.splits])
        if not scores:
            row.flags.add(ResultFlag.DIVERGED)
        if speed:
            row.device = "RTX 2080 Ti"
            row.device_count = 1
        rows.append(row)
    for name, glue, millions, scores in _TUNED_RESULTS:
        row = Row(name, TUNED, glue, parameter_count=millions * 10**6)
        for each, score in zip(AVERAGED_TASKS, scores, strict=True):
            task = ScoredTask.from_glue(each.name, TUNED)
            details = describe_protocol(task, TUNED, TRANSFER_SOURCE_JOB[0] if task.name in TRANSFER_TASKS else None)
            row.tasks[task.name] = TaskCell(task, [score, None][: len(task.splits)], details=details)
        rows.append(row)
    for row in rows:
        row.label += " (published)"
        row.flags.add(ResultFlag.PUBLISHED)
    return rows
