"""The tuned protocol's search for a task's learning rate and epochs, on held-out training examples."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..storage.documents import DocumentFormat
from ..storage.files import compute_fingerprint
from ..storage.result_schemas import SearchTrial, Selection
from ..storage.run_directory import RunDirectory
from ..tasks import protocols
from ..tasks.splitting import split_examples
from .data import TaskData
from .models import ModelFactory
from .results import get_hyperparameters

SEARCH_TRIAL = DocumentFormat[SearchTrial]("search_trial", 1)


class Candidate(NamedTuple):
    lr: float
    epochs: int


class Search:
    """Each candidate's score is stored as it completes, so a search resumes and spreads over ranks."""

    def __init__(self, data: TaskData, run: RunDirectory, weights: str, factory: ModelFactory) -> None:
        task = data.task
        glue = data.glue
        examples = data.splits["train"]
        self.metric = data.task_type.search_metric
        if len(examples) > protocols.MAX_SEARCH_EXAMPLES:
            indices = np.random.default_rng(protocols.SEARCH_SEED).permutation(len(examples))
            examples = examples.select(np.sort(indices[: protocols.MAX_SEARCH_EXAMPLES]))
        train, held_out = split_examples(
            examples, protocols.HELD_OUT_FRACTION, protocols.SEARCH_SEED, data.task_type.is_stratified
        )
        if len(held_out) < 2:
            raise UserError(f"{task.title} has too few training examples to hold some out for glue.protocol=tuned.")
        search_task = dataclasses.replace(task, split_sizes={"train": len(train), "held_out": len(held_out)})
        self.data = data._replace(task=search_task, leaked_count=0, splits={"train": train, "held_out": held_out})
        rates = glue.search_lrs or [float(f"{glue.lr * factor:.6g}") for factor in protocols.LEARNING_RATE_FACTORS]
        epoch_choices = glue.search_epochs or protocols.EPOCH_CHOICES.get(task.name, protocols.DEFAULT_EPOCH_CHOICES)
        self.candidates = [Candidate(lr, epochs) for epochs in sorted(epoch_choices) for lr in sorted(rates)]
        inputs: list[object] = [get_hyperparameters(glue), self.data.describe_data(), self.metric, weights]
        if not factory.is_equivalent_length(self.data, glue.max_length):
            inputs.append(factory.build_tokenizer(data).max_length)
        # Named after its inputs, so that the trials of an abandoned search are never reused for another.
        self.directory = run.glue_directory / task.name / f"search-{compute_fingerprint(inputs)}"

    def get_trial_path(self, candidate: Candidate) -> Path:
        return self.directory / f"lr={candidate.lr:g}-epochs={candidate.epochs}.json"

    def list_pending_candidates(self) -> list[Candidate]:
        if len(self.candidates) == 1:  # there is nothing to choose
            return []
        return [candidate for candidate in self.candidates if not self.get_trial_path(candidate).exists()]

    def store_trial(self, candidate: Candidate, score: float | None) -> None:
        SEARCH_TRIAL.write(
            self.get_trial_path(candidate), SearchTrial(lr=candidate.lr, epochs=candidate.epochs, score=score)
        )

    def select_candidate(self) -> Selection:
        """Ties go to the fewest epochs, then to the lowest rate."""
        paths = list(map(self.get_trial_path, self.candidates)) if len(self.candidates) > 1 else []
        trials = [SearchTrial(lr=t["lr"], epochs=t["epochs"], score=t["score"]) for t in map(SEARCH_TRIAL.read, paths)]
        scores = [-math.inf if trial["score"] is None else trial["score"] for trial in trials] or [0]
        best = self.candidates[scores.index(max(scores))]
        splits = self.data.splits
        return Selection(
            lr=best.lr,
            epochs=best.epochs,
            started_from=protocols.TRANSFER_SOURCE_JOB[0] if self.data.task.name in protocols.TRANSFER_TASKS else None,
            metric=self.metric,
            rows={name: len(examples) for name, examples in splits.items()},
            fingerprint=splits["held_out"].fingerprint,
            trials=trials,
        )
