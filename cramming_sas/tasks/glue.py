"""The GLUE tasks: their columns, labels, metrics and official split sizes."""

from .task import DIAGNOSTIC_SPLIT, Task

# The scores of a data directory that contains this file are flagged as generated.
GENERATED_MARKER_FILE = "GENERATED.txt"


def _make_sizes(train: int, validation: int) -> dict[str, int]:
    return {"train": train, "validation": validation}


_SENTENCE = (("sentence",),)
_PAIR = (("sentence1",), ("sentence2",))
_MNLI_PAIR = (("premise", "sentence1"), ("hypothesis", "sentence2"))
_MRPC_PAIR = (("sentence1", "#1 string"), ("sentence2", "#2 string"))
_QQP_PAIR = (("question1",), ("question2",))
_ENTAILMENT = ("entailment", "not_entailment")
_ACCURACY = ("accuracy",)
_F1 = ("f1", "accuracy")
_MATTHEWS = ("matthews_correlation",)
_MNLI_LABELS = ("entailment", "neutral", "contradiction")
_MNLI_SIZES = {"train": 392_702, "validation_matched": 9815, "validation_mismatched": 9832}

# The tasks in the GLUE average, in the order of the table's columns.
AVERAGED_TASKS = [
    Task("mnli", "MNLI", _MNLI_PAIR, _MNLI_LABELS, _ACCURACY, _MNLI_SIZES, (DIAGNOSTIC_SPLIT,)),
    Task("sst2", "SST-2", _SENTENCE, ("negative", "positive"), _ACCURACY, _make_sizes(67_349, 872)),
    Task("stsb", "STS-B", _PAIR, (), ("pearson", "spearmanr"), _make_sizes(5749, 1500), type="regression"),
    Task("rte", "RTE", _PAIR, _ENTAILMENT, _ACCURACY, _make_sizes(2490, 277)),
    Task("qnli", "QNLI", (("question",), ("sentence",)), _ENTAILMENT, _ACCURACY, _make_sizes(104_743, 5463)),
    Task("qqp", "QQP", _QQP_PAIR, ("not_duplicate", "duplicate"), _F1, _make_sizes(363_846, 40_430)),
    Task("mrpc", "MRPC", _MRPC_PAIR, ("not_equivalent", "equivalent"), _F1, _make_sizes(3668, 408)),
    Task("cola", "CoLA", _SENTENCE, ("unacceptable", "acceptable"), _MATTHEWS, _make_sizes(8551, 1043)),
]
_WNLI = Task("wnli", "WNLI", _PAIR, ("not_entailment", "entailment"), _ACCURACY, _make_sizes(635, 71))
GLUE_TASKS = {task.name: task for task in [*AVERAGED_TASKS, _WNLI]}
