"""Atomic writes, directory locks and checksums."""

import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError

logger = logging.getLogger(__name__)

DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class DiskFullError(UserError, OSError):
    """A write exceeded the free space, a quota or the file size limit."""


def get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CRAMMING_SAS_CACHE") or user_cache / "cramming-sas").expanduser()


def find_existing_parent(path: Path) -> Path:
    return next(parent for parent in [path, *path.absolute().parents] if parent.exists())


def get_free_bytes(path: Path) -> int:
    return shutil.disk_usage(find_existing_parent(path)).free


@contextmanager
def write_atomically(target: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, then fsync it and rename it to `target`.

    Its files get the permissions that the umask allows. With `overwrite=False`, a file at `target` is an error, even
    if another process creates it in the meantime.
    """
    temporary_path = _get_temporary_path(target)
    with _translate_disk_full_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_path(temporary_path)
        try:
            file_mode = _probe_default_file_mode(temporary_path)
            yield temporary_path
            for path in [*temporary_path.rglob("*"), temporary_path]:
                if path.is_file() and path.stat().st_mode != file_mode:  # safetensors creates files with mode 600
                    path.chmod(file_mode)
                _fsync_path(path)
            if not overwrite:
                _create_exclusively(target)
            temporary_path.replace(target)
            _fsync_path(target.parent)
        finally:
            remove_path(temporary_path)


@contextmanager
def _translate_disk_full_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # safetensors and tokenizers raise their own types, which have no errno
        if cause := next((text for text in map(os.strerror, DISK_FULL_ERRNOS) if text in str(error)), None):
            raise DiskFullError(f"Cannot write {target}: {cause}. Free disk space, and run this again.") from None
        raise


def _probe_default_file_mode(path: Path) -> int:
    """Create a file to read its mode, because `os.umask` cannot be read without a race between threads."""
    path.touch()
    mode = path.stat().st_mode
    path.unlink()
    return mode


def _create_exclusively(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise UserError(f"{path} exists, and nothing is overwritten. Remove it, or choose another out=.") from None


def write_text_atomically(target: Path, text: str) -> None:
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Rename before deleting, so that no reader sees a partly deleted directory."""
    if path.exists():
        remove_path(path.rename(_get_temporary_path(path)))


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path, blocking: bool = False) -> Iterator[None]:
    """Take an exclusive lock, which the OS releases if the process dies, and delete stale temporary files."""
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not blocking:
            raise UserError(f"Another process has locked {directory}. Wait for it, or choose another out=.") from None
        logger.info("Waiting for another process to unlock %s", directory)
        lock.acquire()
    try:
        for stale_path in [*directory.glob(".*.partial"), *directory.glob("checkpoints/.*.partial")]:
            remove_path(stale_path)
        yield
    finally:
        lock.release()


def compute_fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_checksum_mismatch(path: Path, expected: str, actual: str) -> str:
    return f"Checksum mismatch in {path}: expected {expected[:16]}, got {actual[:16]}."
