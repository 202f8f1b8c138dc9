"""Resolving `data.source` to lists of local or Hub files."""

from collections.abc import Sequence
from typing import NamedTuple

import fsspec

from ..config.data_schema import DataSettings
from ..errors import UserError
from ..formats.streams import SourceFile
from ..storage.hub import is_hub_name, translate_hub_errors
from .local_files import find_local_files, select_corpus_files

GOLDEN_RATIO = (5**0.5 - 1) / 2
LOCAL_FILES_HINT = "To use local files, set data.source to a file, a directory or a quoted glob."


class WeightedSource(NamedTuple):
    """Files that are packed into the same shards, and the fraction of each batch that is drawn from them."""

    name: str
    files: list[SourceFile]
    weight: float


def get_source_names(data: DataSettings) -> list[str]:
    if not data.source:
        raise UserError(f"data={data.preset} needs data.source. {LOCAL_FILES_HINT}")
    names = [data.source] if isinstance(data.source, str) else data.source
    if data.weights is not None and len(data.weights) != len(names):
        raise UserError(f"data.weights has {len(data.weights)} value(s) for {len(names)} source(s). Give one for each.")
    return names


def format_source(data: DataSettings) -> str:
    names = get_source_names(data)
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def has_hub_source(data: DataSettings) -> bool:
    return any(map(is_hub_name, get_source_names(data)))


def get_weights(data: DataSettings) -> list[float]:
    return [round(weight / sum(data.weights), 12) for weight in data.weights] if data.weights else [1.0]


def list_source_files(data: DataSettings, log_skipped: bool = False) -> list[list[SourceFile]]:
    return [find_source_files(name, data, log_skipped) for name in get_source_names(data)]


def group_sources(data: DataSettings, listings: list[list[SourceFile]]) -> list[WeightedSource]:
    """Without `data.weights`, all files form one source."""
    if data.weights:
        return list(map(WeightedSource, get_source_names(data), listings, get_weights(data)))
    return [WeightedSource(format_source(data), [file for files in listings for file in files], 1.0)]


def find_source_files(source: str, data: DataSettings, log_skipped: bool = False) -> list[SourceFile]:
    if is_hub_name(source):
        return spread_evenly(_list_hub_files(source, data))
    return spread_evenly(select_corpus_files(find_local_files(source, data), data, log_skipped))


def spread_evenly[T](items: Sequence[T]) -> list[T]:
    """Return a low-discrepancy order, so that any prefix is spread evenly over `items`."""
    return [items[i] for i in sorted(range(len(items)), key=lambda i: i * GOLDEN_RATIO % 1)]


def _list_hub_files(source: str, data: DataSettings) -> list[SourceFile]:
    import datasets

    with translate_hub_errors("data.source", source, LOCAL_FILES_HINT):
        splits = datasets.load_dataset_builder(source, data.subset, data_files=data.files).config.data_files
        if "train" not in splits:
            raise UserError(f"{source} has no train split. Select its files with data.files=PATTERN.")
        # Each URL is pinned to a commit, so a resumed preparation reads the same files.
        return [SourceFile(url, fsspec.filesystem("hf").size(url)) for url in sorted(splits["train"])]
