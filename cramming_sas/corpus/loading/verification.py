"""Verifying the shards' checksums in the background, because reading a day's corpus takes minutes."""

import threading
from typing import Self

from ...errors import UserError
from ..dataset import Corpus


class ShardVerifier:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self._error: UserError | OSError | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._verify_shards, name="shard-verifier", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_cancelled = True

    def wait_until_verified(self, timeout: float | None) -> bool:
        """Return whether every shard has been verified. Raise at the first mismatch."""
        self._thread.join(timeout)
        is_finished = not self._thread.is_alive()
        if self._error:
            raise self._error
        return is_finished

    def _verify_shards(self) -> None:
        try:
            for shard in self.corpus.shards:
                if self._is_cancelled:
                    return
                self.corpus.verify_file(shard["file"], shard["sha256"])
        except (UserError, OSError) as error:
            self._error = error
