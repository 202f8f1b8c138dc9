"""The part of a corpus that later shards do not change: its tokenizer, its validation set and its partitions."""

import logging
from pathlib import Path

import numpy as np

from ...config.schema import Settings
from ...errors import UserError
from ...formats.streams import SourceFile
from ...storage.documents import CORPUS_MANIFEST
from ...storage.files import compute_sha256, remove_path, write_atomically
from ...storage.schemas import CorpusManifest, JsonObject, SourceEntry
from ..cache import KEY_VERSION
from ..dataset import MANIFEST_FILE, TOKENIZER_DIRECTORY, VALIDATION_FILE, save_sequences
from ..documents import TOKEN_COLUMN
from ..sources import format_source, group_sources
from ..tokenizer.files import load_vocabulary, save_vocabulary
from ..tokenizer.training import train_vocabulary
from .packing import pack_sequences
from .partitions import assign_segments
from .source_sample import hash_document, sample_source
from .tokenization import DocumentTokenizer

logger = logging.getLogger(__name__)


def initialize_corpus(
    directory: Path, settings: Settings, key: str, listings: list[list[SourceFile]]
) -> CorpusManifest:
    """`listings` has the files of each name in `data.source`."""
    data = settings.data
    vocabulary = load_vocabulary(data, listings[0]) if data.tokenizer or data.tokenizer_folder else None
    if vocabulary is None and data.column == TOKEN_COLUMN:
        raise UserError(f"data.column={TOKEN_COLUMN} is already tokenized. Set data.tokenizer= to its tokenizer.")
    logger.info("Sampling %d file(s) for the vocabulary and the validation set", sum(map(len, listings)))
    sources = group_sources(data, listings)
    samples = [sample_source(source, data) for source in sources]
    if vocabulary is None:
        training = [document for sample in samples for document in sample.training]
        vocabulary = train_vocabulary(training, settings.model.vocab_size, data.ascii, data.vocabulary, data.lowercase)
    tokenizer, special_tokens = vocabulary
    special_ids: JsonObject = {role: tokenizer.token_to_id(token) for role, token in special_tokens.items()}

    tokenize = DocumentTokenizer(tokenizer, special_ids, data)
    validation = []
    entries = []
    validation_tokens = 0
    for source, sample in zip(sources, samples, strict=True):
        tokens = tokenize(sample.validation).tokens
        validation_tokens += len(tokens)
        sequence_count = max(round(data.validation_rows * source.weight), 1)
        validation.append(pack_sequences(tokens, data.row_length, None, seed=0)[0][:sequence_count])
        # Tokenized sources are often sorted, so any part of one must be drawn from all of it.
        is_interleaved = not sample.is_whole_source or data.column == TOKEN_COLUMN
        entry = SourceEntry(
            name=source.name,
            weight=source.weight,
            estimated_tokens=round(len(tokens) / sum(map(len, sample.validation)) * sample.source_bytes),
            interleaved=is_interleaved,
            cursors=[[0, 0] for _ in assign_segments(source.files, data, is_interleaved)],
            exhausted=False,
        )
        entries.append(entry)
    if not len(sequences := np.concatenate(validation)):
        hint = " The filter may have dropped them: see data.filter_cutoff." if data.filter else ""
        if tokenize.is_ascii_only and not data.filter:
            hint = " The tokenizer deletes every script but Latin."
        raise UserError(
            f"data.source={format_source(data)} is too small: its validation documents have {validation_tokens} "
            f"tokens, fewer than data.row_length={data.row_length}. Add more text.{hint}"
        )

    remove_path(directory / TOKENIZER_DIRECTORY)
    with write_atomically(directory / TOKENIZER_DIRECTORY) as temporary_directory:
        save_vocabulary(vocabulary, temporary_directory, data.row_length)
    manifest = CorpusManifest(
        key=key,
        key_version=KEY_VERSION,
        source=format_source(data),
        files=[(file.url, file.size) for files in listings for file in files],
        file_counts=list(map(len, listings)),
        sources=entries,
        row_length=data.row_length,
        vocab_size=tokenizer.get_vocab_size(),
        special_ids=special_ids,
        full_stop=tokenizer.token_to_id(".") if data.curriculum else None,
        tokenizer_sha256=compute_sha256(directory / TOKENIZER_DIRECTORY / "tokenizer.json"),
        validation=save_sequences(directory / VALIDATION_FILE, sequences),
        held_out=[hash_document(document) for sample in samples for document in sample.validation],
        exhausted=False,
        shards=[],
    )
    return CORPUS_MANIFEST.write(directory / MANIFEST_FILE, manifest)
