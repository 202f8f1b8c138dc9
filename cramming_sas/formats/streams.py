"""Opening a local or remote file as a stream of decompressed bytes."""

import bz2
import gzip
import io
import logging
import lzma
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa

from ..errors import UserError
from ..storage.hub import describe_hub_error, raise_if_permanent

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 5, 20, 60, 180)
# Requests double while reading is sequential: a sample downloads little, and a long read stays under rate limits.
MIN_REQUEST_BYTES = 2**20
MAX_REQUEST_BYTES = 2**24
# Short reads keep a decompressor's read-ahead small, so that the file position measures how much text was consumed.
MAX_READ_BYTES = 2**14
MAX_ZSTD_WINDOW_LOG = 31  # `zstd --long=31`


class SourceFile(NamedTuple):
    url: str
    size: int

    @property
    def is_remote(self) -> bool:
        return "://" in self.url


class ReadableStream(io.RawIOBase):
    def readable(self) -> bool:
        return True


class RemoteFile(ReadableStream):
    """Retries each failed range request, so that the decompressor above it never restarts."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.position = 0
        self._handle: Any = None
        self._block = b""
        self._block_start = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.file.size:
            return 0
        if not 0 <= (offset := self.position - self._block_start) < len(self._block):
            is_sequential = 0 <= offset - len(self._block) < MIN_REQUEST_BYTES
            length = min(max(2 * len(self._block) * is_sequential, MIN_REQUEST_BYTES), MAX_REQUEST_BYTES)
            self._block = self._read_with_retries(min(length, self.file.size - self.position))
            self._block_start = self.position
            offset = 0
        content = self._block[offset : offset + len(buffer)]
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)

    def _read_with_retries(self, length: int) -> bytes:
        delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return self._read_range(length)
            except Exception as error:  # a network error may come from the HTTP client, the Hub's client or fsspec
                subject = f"Cannot read {self.file.url} at byte {self.position:,}"
                raise_if_permanent(error, subject)
                message = f"{subject}: {describe_hub_error(error)}"
                if (delay := next(delays, None)) is None:
                    raise UserError(f"{message} Run the same command to resume from the last shard.") from error
                logger.warning("%s Retrying in %d s.", message, delay)
                time.sleep(delay)

    def _read_range(self, length: int) -> bytes:
        if self._handle is None:
            filesystem, path = fsspec.url_to_fs(self.file.url)
            self._handle = filesystem.open(path, "rb", cache_type="none")
        self._handle.seek(self.position)
        if len(content := self._handle.read(length)) != length:
            raise OSError(f"expected {length:,} bytes, got {len(content):,}")
        return content


class ByteRange(ReadableStream):
    """The next `length` bytes of a file."""

    def __init__(self, file: IO[bytes], length: int) -> None:
        self.file = file
        self.length = length
        self.bytes_read = 0

    def readinto(self, buffer: Any) -> int:
        content = self.file.read(min(len(buffer), self.length - self.bytes_read, MAX_READ_BYTES))
        buffer[: len(content)] = content
        self.bytes_read += len(content)
        return len(content)


class DecompressedStream(ReadableStream):
    """Concatenated frames. `bz2.open` and `lzma.open` take a corrupt later frame for the end of the file."""

    def __init__(self, file: ByteRange, make_decompressor: Callable[[], Any]) -> None:
        self.file = file
        self.make_decompressor = make_decompressor
        self._decompressor = make_decompressor()

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data.lstrip(b"\0")  # xz allows padding between frames
                while not compressed:
                    if not (block := self.file.read(MAX_READ_BYTES)):
                        return 0
                    compressed = block.lstrip(b"\0")
                self._decompressor = self.make_decompressor()
            elif self._decompressor.needs_input and not (compressed := self.file.read(MAX_READ_BYTES)):
                raise EOFError("the file ends inside a compressed frame")
            content = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


def open_file(file: SourceFile) -> IO[bytes]:
    return io.BufferedReader(RemoteFile(file)) if file.is_remote else Path(file.url).open("rb")


def decompress_stream(stream: ByteRange, codec: str | None) -> Any:
    """Every decompressor here reads concatenated frames, and rejects a truncated or corrupt one."""
    if codec is None:
        return io.BufferedReader(stream)
    if codec == "gz":
        return gzip.open(io.BufferedReader(stream))
    if codec in ("bz2", "xz"):
        make_decompressor = bz2.BZ2Decompressor if codec == "bz2" else lzma.LZMADecompressor
        return io.BufferedReader(DecompressedStream(stream, make_decompressor))
    if sys.version_info >= (3, 14):
        from compression import zstd

        options = {zstd.DecompressionParameter.window_log_max.value: MAX_ZSTD_WINDOW_LOG}
        return io.BufferedReader(DecompressedStream(stream, lambda: zstd.ZstdDecompressor(options=options)))
    return pa.input_stream(pa.PythonFile(stream, mode="r"), compression="zstd")


def find_line_start(file: IO[bytes], offset: int) -> int:
    """Return the offset of the first line that starts at or after `offset`."""
    file.seek(max(offset - 1, 0))
    while offset and (piece := file.readline(2**20)) and not piece.endswith(b"\n"):
        pass
    return file.tell()


def count_lines(file: IO[bytes], end: int) -> int:
    file.seek(0)
    stream = ByteRange(file, end)
    return sum(block.count(b"\n") for block in iter(lambda: stream.read(MAX_READ_BYTES), b""))
