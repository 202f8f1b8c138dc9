"""Pairs of an acceptable and an unacceptable sentence, as in BLiMP, which a language model ranks with no training."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel

from ...errors import UserError
from ...formats.options import FORMATS, parse_file_name
from ...formats.tables import Table, open_table
from ...model import SasConfig
from ...tasks.columns import TextColumns, get_text
from ...tasks.task import Examples, Splits, Task
from ..batching import TokenizedSplit
from ..distinct_texts import DistinctTextSplit
from ..loading import ModelLoader
from ..sources import TaskSource, build_format_options
from ..text_pairs import read_complete_rows
from ..tokenization import TaskTokenizer
from .base import SplitScore, TaskType

if TYPE_CHECKING:
    from ..inference import InferenceRunner

SENTENCE_COLUMNS = "sentence_good", "sentence_bad"
PHENOMENON_COLUMNS = "phenomenon", "linguistics_term"
PAIR_FORMATS = "json", "csv", "tsv", "parquet", "arrow"  # a directory's other files, such as a README, are not read


class MinimalPairs(TaskType):
    """An example's label is its phenomenon. A pair is correct if its first sentence has the higher score."""

    name = "minimal_pairs"
    is_trainable = False

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        settings = source.settings
        if source.split_names != ["validation"]:
            raise UserError("task.type=minimal_pairs trains nothing. Pass the pairs as task.validation_file alone.")
        names = settings.text_columns or list(SENTENCE_COLUMNS)
        if len(names) != 2:
            raise UserError(f"task.text_columns must name the acceptable and the unacceptable sentence, got {names}.")
        if (directory := source.get_path("validation")) and directory.is_dir():
            options = build_format_options(settings, names, "task.text_columns")
            tables = (open_table(path, options) for path in _list_pair_files(directory))
        else:
            tables = (source.open_table(split, names) for split in source.split_names)
        examples = Examples()
        generator = np.random.default_rng(settings.split_seed)
        for table in tables:
            pairs = _read_pairs(table, names)
            pairs = pairs.select(np.sort(generator.permutation(len(pairs))[: settings.pairs_per_file]))
            examples.texts += pairs.texts
            examples.labels += pairs.labels
        return source.make_task(cls.name, names, [], ["accuracy"]), {"validation": examples}

    def tokenize_split(self, examples: Examples, tokenizer: TaskTokenizer) -> TokenizedSplit:
        return DistinctTextSplit.tokenize(examples, tokenizer)

    def load_model(self, loader: ModelLoader, config: Any) -> tuple[PreTrainedModel, set[str]]:
        model, new_keys = loader.load_model(
            config, "AutoModelForCausalLM" if _is_decoder(config) else "AutoModelForMaskedLM"
        )
        if new_keys:
            raise UserError(
                f"{loader.name} has no language-model head, which lacks {min(new_keys)}. Pass a pretrained model."
            )
        return model, new_keys

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        from ..likelihood import compute_log_likelihoods, compute_pseudo_log_likelihoods  # they import the runner

        assert isinstance(split, DistinctTextSplit)
        compute_scores = compute_log_likelihoods if _is_decoder(runner.model.config) else compute_pseudo_log_likelihoods
        good_scores, bad_scores = compute_scores(split.sequences, runner).numpy()[split.sequence_indices].T
        margins = good_scores - bad_scores
        phenomena = np.array(split.examples.labels)
        metrics: dict[str, float | None] = {"accuracy": float(np.mean(margins > 0))}
        for phenomenon in np.unique(phenomena):
            metrics[f"accuracy/{phenomenon}"] = float(np.mean(margins[phenomena == phenomenon] > 0))
        return SplitScore(metrics, margins.round(4).tolist(), is_constant=not margins.any())


def _is_decoder(config: Any) -> bool:
    if isinstance(config, SasConfig):
        return config.causal
    is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in getattr(config, "auto_map", {})
    return not is_masked or getattr(config, "is_decoder", False)


def _list_pair_files(directory: Path) -> list[Path]:
    paths = sorted(
        path
        for path in directory.iterdir()
        if not path.name.startswith(".") and FORMATS.get(parse_file_name(path.name).extension) in PAIR_FORMATS
    )
    if not paths:
        raise UserError(f"task.validation_file={directory} has no JSON Lines, CSV, TSV or Parquet file.")
    return paths


def _read_pairs(table: Table, names: list[str]) -> Examples:
    """A pair without a phenomenon takes its file's name."""
    columns = TextColumns.find(table, names)
    phenomenon_indices = [table.find_column(name, "") for name in PHENOMENON_COLUMNS if table.has_column(name)]
    file_stem = Path(table.name).name.partition(".")[0]
    pairs = Examples()
    for record, texts in read_complete_rows(table, columns):
        pairs.texts.append(texts)
        pairs.labels.append(next(filter(None, (get_text(record, i).strip() for i in phenomenon_indices)), file_stem))
    return pairs
