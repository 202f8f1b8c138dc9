"""The fields of the corpus and pretraining documents. The keys are the stored format: never rename one."""

from typing import Any, Literal, NotRequired, TypedDict

type JsonObject = dict[str, Any]
type RunStatus = Literal["unfinished", "finished", "diverged"]
type Gains = dict[str, list[float | None]]  # by name, then by layer


class SequenceFile(TypedDict):
    file: str
    rows: int  # the sequence count
    bytes: int
    sha256: str


class ShardEntry(SequenceFile):
    source: int  # an index into the manifest's sources
    buckets: list[int]  # the sequence count of each curriculum bucket
    documents: dict[str, int]  # cumulative counts by status
    unknown_tokens: int  # cumulative
    next_document: list[int]  # the round, and the document index within it, at which the next shard starts
    leftover: list[int]  # tokens that did not fill a sequence


class SourceEntry(TypedDict):
    """One for each of `data.weights`, or a single one without it."""

    name: str
    weight: float
    estimated_tokens: int
    interleaved: bool  # False if its files are packed one after another
    cursors: list[list[int]]  # each partition's position at the start of the last shard's final round
    exhausted: bool


class CorpusManifest(TypedDict):
    key: str
    key_version: NotRequired[int]  # absent up to 0.3.0
    source: str | None
    files: list[tuple[str, int]]  # URL and size
    file_counts: list[int]  # for each name in `data.source`
    sources: list[SourceEntry]
    row_length: int
    vocab_size: int
    special_ids: dict[str, int]
    full_stop: int | None  # the id of "."; None without a curriculum
    tokenizer_sha256: str
    validation: SequenceFile
    held_out: list[str]  # hashes of the validation documents
    exhausted: bool
    shards: list[ShardEntry]


class CorpusSize(TypedDict):
    """The `data.tokens` that was chosen for a run, stored before its corpus is prepared."""

    tokens: int
    read_tokens: float  # by the fastest run that shares the corpus
    settings_fingerprint: str


class CheckpointManifest(TypedDict):
    sha256: dict[str, str]  # by file name


class RunSummary(TypedDict, total=False):
    """Fields appear as the run proceeds. A finished run has all but `cause` and `backend_fallback`."""

    status: RunStatus
    cause: str  # of the divergence
    id: str
    block: str
    size: str
    recipe: str
    parameters: int
    vocab_size: int  # the tokenizer's, which may differ from `model.vocab_size`
    steps: int
    tokens: int
    seconds: float
    tokens_per_second: float | None
    val_loss: float | None
    unigram_loss: float  # the validation loss of predicting token frequencies
    passes_over_data: float  # over the source that repeats most
    skipped_steps: int
    rollbacks: int
    device: str | None
    device_count: int
    precision: str
    backend: str  # "torch + triton" if the run was resumed on the other one
    backend_fallback: str  # why `auto` left a faster execution mode
    compiled: bool
    cuda_graphs: bool
    micro_batch: int
    peak_memory_bytes: int
    preparation_seconds: float
    warm_up_seconds: float
    source: str | None
    source_is_on_hub: bool
    data_fingerprint: str
    corpus_folder: str
    settings: JsonObject  # those that determine the result
    versions: dict[str, str]


class StepMetrics(TypedDict):
    step: int
    tokens: int
    seconds: float
    progress: float
    loss: float
    lr: float
    batch_size: int
    grad_norm: float
    gains: NotRequired[Gains]
    val_loss: NotRequired[float]
