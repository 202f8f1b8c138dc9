"""A bounded sample of a source, which trains the tokenizer, supplies the validation set and estimates the size."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from ...config.data_schema import DataSettings
from ...errors import UserError
from ...formats.options import parse_file_name
from ..documents import Document, DocumentReader
from ..sources import WeightedSource

# The number of positions at which the sample reads. Each costs a request on the Hub, and a short read of a compressed
# file measures its compression ratio poorly.
MIN_PROBES = 16
MAX_LOCAL_PROBES = 1024
MAX_COMPRESSED_PROBES = 128
MAX_REMOTE_PROBES = 64
MIN_PROBE_BYTES = 2**16
# Where an uncompressed local file cannot be entered at any position, up to this multiple of its quota is scanned.
MAX_SCAN_FACTOR = 64
MAX_VALIDATION_FRACTION = 0.05
# Eight times the text that the validation set needs, at four bytes per token, so that it spans many documents.
VALIDATION_BYTES_PER_TOKEN = 8 * 4


@dataclass
class SourceSample:
    training: list[Document] = field(default_factory=list)
    validation: list[Document] = field(default_factory=list)
    source_bytes: float = 0.0  # the estimated size of all the source's documents
    is_whole_source: bool = True


def sample_source(source: WeightedSource, data: DataSettings) -> SourceSample:
    """Read the source's share of `data.sample_bytes`, spread over its files and over positions within each.

    The result is independent of `data.tokens`.
    """
    files = source.files
    sample = SourceSample()
    remaining_bytes = max(round(data.sample_bytes * source.weight), 1)
    max_probes = MAX_COMPRESSED_PROBES if parse_file_name(files[0].url).codec else MAX_LOCAL_PROBES
    max_probes = MAX_REMOTE_PROBES if any(file.is_remote for file in files) else max_probes
    probe_count = min(max(remaining_bytes // MIN_PROBE_BYTES, MIN_PROBES), max_probes)
    # Smallest first, so that the quota that a small file cannot fill passes to the others.
    probed_files = sorted(files[:probe_count], key=lambda file: file.size)
    documents: list[Document] = []
    text_bytes = 0
    stored_bytes = 0.0
    for index, file in enumerate([*probed_files, *files[probe_count:]]):
        if remaining_bytes <= 0:
            sample.is_whole_source = False
            break
        reader = DocumentReader(file, data)
        quota = remaining_bytes // max(len(probed_files) - index, 1)
        max_parts = reader.count_parts() if file.size > quota or reader.format == "parquet" else 1
        part_count = min(max_parts, target_parts := max(probe_count // len(probed_files), 1))
        can_scan = not (file.is_remote or reader.codec) and (max_parts < target_parts or max_parts == 1)
        for part in range(part_count):
            with closing(reader.read_documents(part, part_count)) as stream:
                kept, scanned_bytes, is_whole = _sample_part(stream, quota // (part_count - part), can_scan)
            documents += kept
            kept_bytes = sum(map(len, kept))
            quota = quota - kept_bytes
            remaining_bytes = remaining_bytes - kept_bytes
            text_bytes = text_bytes + scanned_bytes
            stored_bytes = stored_bytes + reader.get_bytes_read()
            sample.is_whole_source &= is_whole
    sample.source_bytes = text_bytes * sum(file.size for file in files) / max(stored_bytes, 1)
    hashes = list(map(hash_document, documents))
    held_out = _select_validation_documents(documents, hashes, data.validation_rows * data.row_length * source.weight)
    sample.training = [document for document, key in zip(documents, hashes, strict=True) if key not in held_out]
    sample.validation = [held_out[key] for key in sorted(held_out)]
    if not sample.training:
        raise UserError(
            f"data.source={source.name} has {len(held_out)} distinct non-empty document(s), and training and "
            "validation need one each. Add text, or split text files further with data.sample_by=paragraph or line."
        )
    return sample


def hash_document(document: Document) -> str:
    """Copies that differ only in their line ends have the same hash."""
    return hashlib.sha256(document.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).hexdigest()[:16]


def _sample_part(stream: Iterator[Document], quota: int, can_scan: bool) -> tuple[list[Document], int, bool]:
    """Return about `quota` bytes of documents, the bytes that were read, and whether those documents are all."""
    kept: list[Document] = []
    kept_bytes = 0
    scanned_bytes = 0
    stride = 1
    for index, document in enumerate(filter(None, stream)):
        scanned_bytes += len(document)
        if index % stride == 0:
            kept.append(document)
            kept_bytes += len(document)
        if kept_bytes >= quota:
            if not can_scan or stride == MAX_SCAN_FACTOR or len(kept) < 4:
                return kept, scanned_bytes, False
            kept = kept[::2]
            stride = 2 * stride
            kept_bytes = sum(map(len, kept))
    return kept, scanned_bytes, stride == 1


def _select_validation_documents(documents: list[Document], hashes: list[str], tokens: float) -> dict[str, Document]:
    """Select by content hash, so that duplicates of a document are in the same split."""
    max_bytes = MAX_VALIDATION_FRACTION * sum(map(len, documents))
    remaining_bytes = min(max_bytes, tokens * VALIDATION_BYTES_PER_TOKEN)
    distinct = dict(zip(hashes, documents, strict=True))
    selected = {}
    for key in sorted(distinct, key=lambda key: (len(distinct[key]) > max_bytes, key)):
        if remaining_bytes <= 0:
            break
        selected[key] = distinct[key]
        remaining_bytes -= len(distinct[key])
    return selected
