"""Retrieval benchmarks: reading BEIR's layout, and scoring a ranking as trec_eval does."""

import functools
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..formats.options import FormatOptions
from ..formats.records import Record, format_columns
from ..formats.tables import open_table
from ..storage.files import compute_fingerprint
from .task import Examples

RETRIEVAL_METRICS = "ndcg_at_10", "recall_at_10", "recall_at_100", "mrr_at_10"
RANKING_DEPTH = 100
QRELS_DIRECTORY = "qrels"
QRELS_NAMES = {"train": ["train"], "validation": ["test", "dev"]}  # in order of preference
BEIR_LAYOUT = "A BEIR directory has corpus.jsonl, queries.jsonl and qrels/test.tsv."

type Judgments = dict[int, float]  # a query's relevant documents: the gain by index in the corpus


class Document(NamedTuple):
    id: str
    text: str
    location: str = ""


@dataclass
class RetrievalExamples(Examples):
    """Each example is a query, labeled with its `Judgments`. A corpus in a file is streamed, and never held."""

    corpus: Path | list[str] = field(default_factory=list)
    corpus_fingerprint: str = ""
    # By query index: the document that is the query itself, as in Quora and ArguAna, and is not ranked.
    excluded_documents: dict[int, int] = field(default_factory=dict)
    document_count: int = 0

    @classmethod
    def from_pairs(cls, pairs: Examples) -> "RetrievalExamples":
        """Search for each first text among all the other texts."""
        document_indices: dict[str, int] = {}
        judgments: dict[str, Judgments] = {}
        for query, positive, *negatives in pairs.texts:
            for text in positive, *negatives:
                document_indices.setdefault(text, len(document_indices))
            judgments.setdefault(query, {})[document_indices[positive]] = 1.0
        excluded_documents = {
            index: document_indices[query]
            for index, (query, relevant) in enumerate(judgments.items())
            if query in document_indices and document_indices[query] not in relevant
        }
        corpus = list(document_indices)
        return cls(
            [(query,) for query in judgments],
            list(judgments.values()),
            corpus=corpus,
            corpus_fingerprint=pairs.fingerprint,
            excluded_documents=excluded_documents,
            document_count=len(corpus),
        )

    def iterate_documents(self) -> Iterator[Document]:
        if isinstance(self.corpus, Path):
            return _read_documents(self.corpus)
        return (Document(str(index), text) for index, text in enumerate(self.corpus))

    def list_relevant_pairs(self) -> Examples:
        indices = {index for judgments in self.labels for index in judgments}
        texts = {index: document.text for index, document in enumerate(self.iterate_documents()) if index in indices}
        pairs = [
            (query, texts[index])
            for (query,), judgments in zip(self.texts, self.labels, strict=True)
            for index in judgments
        ]
        return Examples(list(pairs), [1] * len(pairs))

    @functools.cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint([self.texts, self.labels, self.corpus_fingerprint])


def is_beir_path(path: Path) -> bool:
    """Match a BEIR directory, or one of its files of judgments."""
    return path.is_dir() or path.parent.name == QRELS_DIRECTORY


def read_beir_split(path: Path, split: str) -> RetrievalExamples:
    """Return the queries that have a relevant document. Every id is checked, in one pass over the corpus."""
    directory = path if path.is_dir() else path.parent.parent
    corpus_path = _find_file(directory, ["corpus"])
    queries_path = _find_file(directory, ["queries"])
    qrels_path = _find_file(directory / QRELS_DIRECTORY, QRELS_NAMES[split]) if path.is_dir() else path
    queries = {query.id: query.text for query in _check_unique_ids(_read_documents(queries_path))}
    qrels = list(_read_columns(qrels_path, ["query-id", "corpus-id", "score"]))

    document_indices: dict[str, int] = {}
    self_matches: dict[str, int] = {}
    digest = hashlib.sha256()
    for index, document in enumerate(_read_documents(corpus_path)):
        if document_indices.setdefault(document.id, index) != index:
            raise _make_repeated_id_error(document)
        if queries.get(document.id) == document.text:
            self_matches[document.id] = index
        digest.update(json.dumps(document[:2]).encode())

    gains: dict[str, Judgments] = {}
    for record, (query_id, document_id, score) in qrels:
        if query_id not in queries:
            raise UserError(f"{record.location}: no query in {queries_path} has the id '{query_id}'.")
        if document_id not in document_indices:
            raise UserError(f"{record.location}: no document in {corpus_path} has the id '{document_id}'.")
        gain = _parse_gain(score, record)
        if gains.setdefault(query_id, {}).setdefault(document_indices[document_id], gain) != gain:
            raise UserError(f"{record.location}: an earlier line gives this query and document another score.")

    examples = RetrievalExamples(
        corpus=corpus_path, corpus_fingerprint=digest.hexdigest(), document_count=len(document_indices)
    )
    for query_id, query_gains in gains.items():
        if judgments := {index: gain for index, gain in query_gains.items() if gain > 0}:
            if query_id in self_matches and self_matches[query_id] not in judgments:
                examples.excluded_documents[len(examples)] = self_matches[query_id]
            examples.texts.append((queries[query_id],))
            examples.labels.append(judgments)
    if not examples.labels:
        raise UserError(f"{qrels_path} has no line with a positive score.")
    return examples


def compute_retrieval_metrics(rankings: list[list[int]], judgments: list[Judgments]) -> dict[str, float | None]:
    """`rankings` has the indices of the best documents for each query, best first. Gains are linear."""
    discounts = 1 / np.log2(np.arange(2, 12))
    values = []
    for ranking, relevant in zip(rankings, judgments, strict=True):
        gains = np.array([relevant.get(index, 0.0) for index in ranking])
        ideal_gains = np.sort(list(relevant.values()))[::-1]
        dcg, ideal_dcg = (each[:10] @ discounts[: len(each)] for each in (gains, ideal_gains))
        ranks = np.flatnonzero(gains) + 1
        recalls = [(ranks <= depth).sum() / len(relevant) for depth in (10, 100)]
        values.append([dcg / ideal_dcg, *recalls, (1 / ranks[ranks <= 10]).max(initial=0)])
    return dict(zip(RETRIEVAL_METRICS, np.mean(values, 0).tolist(), strict=True))


def _find_file(directory: Path, stems: list[str]) -> Path:
    for stem in stems:
        paths = sorted(directory.glob(f"{stem}.*"))
        if len(paths) > 1:
            raise UserError(f"{directory} has both {paths[0].name} and {paths[1].name}. Keep one of them there.")
        if paths:
            return paths[0]
    raise UserError(f"{directory} has no file named {' or '.join(f'{stem}.*' for stem in stems)}. {BEIR_LAYOUT}")


def _read_documents(path: Path) -> Iterator[Document]:
    for record, (document_id, text, title) in _read_columns(path, ["_id", "text"], ["title"]):
        if not document_id:
            raise UserError(f"{record.location}: '_id' is empty.")
        yield Document(document_id, f"{title} {text}".strip(), record.location)


def _check_unique_ids(documents: Iterator[Document]) -> Iterator[Document]:
    ids = set()
    for document in documents:
        if document.id in ids:
            raise _make_repeated_id_error(document)
        ids.add(document.id)
        yield document


def _make_repeated_id_error(document: Document) -> UserError:
    return UserError(f"{document.location}: the id '{document.id}' is repeated. Give each text its own.")


def _read_columns(
    path: Path, names: list[str], optional_names: list[str] | None = None
) -> Iterator[tuple[Record, list[str]]]:
    """Yield the values as strings, so that the id 7 in JSON equals the id 7 in TSV."""
    table = open_table(path, FormatOptions("task", names, f"the header to {', '.join(names)}"))
    if missing_names := [name for name in names if not table.has_column(name)]:
        columns = format_columns(table.columns)
        raise UserError(f"{path} has the columns {columns}, and BEIR's layout requires '{missing_names[0]}'.")
    all_names = [*names, *(optional_names or [])]
    indices = [table.find_column(name, "") if table.has_column(name) else None for name in all_names]
    for record in table.records:
        values = [None if index is None else record.values[index] for index in indices]
        if any(isinstance(value, list | dict | bytes) for value in values):
            raise UserError(f"{record.location}: each of {', '.join(all_names)} must be a string or a number.")
        yield record, ["" if value is None else str(value).strip() for value in values]


def _parse_gain(score: str, record: Record) -> float:
    try:
        if math.isfinite(gain := float(score)):
            return gain
    except ValueError:
        pass
    raise UserError(f"{record.location}: the score must be a number, got '{score[:40]}'.")
