"""The `data.*` settings. A new one that affects the corpus also needs an entry in corpus/cache.py."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from ..formats.options import Format, Quoting, SampleBy
from .fields import DATACLASS_CONFIG, Delimiter, Positive, Section, setting


def _parse_source(value: Any) -> Any:
    """Split `[a,b]` at commas only, since a path may contain spaces."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return [name.strip().strip("'\"") for name in value[1:-1].split(",") if name.strip()]
    return value


Source = Annotated[str | list[str] | None, BeforeValidator(_parse_source)]


@dataclass(config=DATACLASS_CONFIG)
class DataSettings(Section):
    preset: str = setting("pile", "Data preset; also written `data=`")
    source: Source = setting(None, "Hub dataset, file, directory or glob, a list of those, or a prepared corpus")
    weights: list[Positive] | None = setting(None, "Each source's share of a batch; null: in proportion to its size")
    subset: str | None = setting(None, "Configuration name of a Hub dataset")
    files: str | None = setting(None, "Glob that selects files within the source")
    column: str = setting("text", "Text column; `input_ids` for tokenized data")
    format: Format = setting("auto", "Format of the files; auto: by each file's name")
    column_names: list[str] | None = setting(None, "Columns of a CSV or TSV file without a header, or of a CoNLL file")
    header_line: int | None = setting(None, "Line of a table's header; null: the line that names the column", 1, 10**6)
    delimiter: Delimiter = setting(None, "A table's delimiter: one character, or `tab`; null: that of its header")
    quoting: Quoting = setting("auto", "Whether a table's quotes enclose cells (`quoted`) or are text (`literal`)")
    sample_by: SampleBy = setting("auto", "What a document is in a text file")
    tokens: str | None = setting(None, "Tokens to prepare; null: all local text, or from the Hub what the run reads")
    vocabulary: Literal["wordpiece", "bpe"] = setting("wordpiece", "Type of tokenizer to train")
    lowercase: bool | None = setting(None, "Lower-case the text; null: for a trained WordPiece vocabulary only")
    tokenizer: str | None = setting(
        None, "Existing tokenizer: tokenizer.json, vocab.txt, vocab.json, directory or Hub model"
    )
    tokenizer_folder: str = setting("", "Directory of an existing tokenizer within the source")
    row_length: int = setting(128, "Sequence length in tokens", 8, 2**14)
    ascii: bool = setting(False, "Strip accents and drop non-ASCII characters")
    filter: bool = setting(False, "Drop documents that tokenize poorly")
    filter_cutoff: Positive = setting(0.25, "Tokens per character at which the filter drops a document")
    curriculum: bool = setting(False, "Train first on the sequences with the most periods")
    sample_bytes: int = setting(50_000_000, "Bytes sampled for the tokenizer and the validation set", 1000, 10**9)
    validation_rows: int = setting(512, "Number of validation sequences", 1, 2**16)
