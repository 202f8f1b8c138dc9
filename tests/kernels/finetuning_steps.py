"""The checked fine-tuning step of each task type, on a one-layer model."""

import torch

from cramming_sas import load_settings
from cramming_sas.finetuning.batching import Batch, TokenSequences
from cramming_sas.finetuning.step_check import FinetuningStep
from cramming_sas.finetuning.task_types import TASK_TYPES
from cramming_sas.model import SasForSequenceClassification, SasForTokenClassification, SasModel
from cramming_sas.tasks.task import Task
from tests.kernels.cases import FAST_RECIPE, Case

TRAINABLE_TYPES = [name for name, type_class in TASK_TYPES.items() if type_class.is_trainable]
# The model class, its output count, and the targets of a batch of four sequences.
HEADS = {
    "classification": (SasForSequenceClassification, 3, torch.tensor([0, 2, 1, 2])),
    "regression": (SasForSequenceClassification, 1, torch.tensor([0.5, -1.0, 2.0, 0.0])),
    "multi_label": (SasForSequenceClassification, 3, torch.eye(4, 3)),
    "token_classification": (SasForTokenClassification, 3, torch.tensor([0, 1, 2, -100])),
    "embedding": (SasModel, 1, torch.arange(2)),
}


def build_finetuning_step(type_name, max_length=8):
    model_class, output_count, targets = HEADS[type_name]
    values = {"num_hidden_layers": 1, "num_labels": output_count, "dropout": 0.1, "pooling": "mean"}
    config = Case(head_count=1, config=FAST_RECIPE | values).build_config()
    config.embedding_config = {"pooling": "mean", "normalize": True}
    task_type = TASK_TYPES[type_name](Task("task", "task", (), ("a", "b", "c"), (), {}, type=type_name))
    batch = Batch(TokenSequences.from_lists({"input_ids": [[1]] * 4}, {"input_ids": 0}), targets)
    return FinetuningStep(model_class, config, 4, max_length, task_type, load_settings().glue, batch)
