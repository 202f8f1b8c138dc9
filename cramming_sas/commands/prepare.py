"""The `prepare` command."""

import os

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..console import show_progress
from ..corpus import cache
from ..corpus.builder import ProcessGroup, SingleProcess
from ..corpus.dataset import Corpus
from ..corpus.preparation import prepare_corpus


def prepare(settings: Settings) -> Corpus:
    """Tokenize and pack `settings.data` into the cache. Shards that are already there are verified and reused."""
    validate_settings(settings)
    group: ProcessGroup = SingleProcess()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from ..runtime.distributed import DistributedContext

        group = DistributedContext(use_gpu=False)
    key = group.run_on_main_process(lambda: cache.compute_cache_key(settings))
    target_tokens = cache.get_target_token_count(settings)
    group.run_on_main_process(lambda: _verify_stored_shards(settings, key, target_tokens))
    return prepare_corpus(settings, key, target_tokens, group)


def _verify_stored_shards(settings: Settings, key: str, target_tokens: int | None) -> None:
    if corpus := cache.open_stored_corpus(cache.get_corpus_directory(settings, key), target_tokens):
        with show_progress("verify") as report_progress:
            for number, shard in enumerate(corpus.shards, start=1):
                corpus.verify_file(shard["file"], shard["sha256"])
                report_progress(number / len(corpus.shards), shard["file"])
