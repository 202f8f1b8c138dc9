"""Listing the files that a local path or glob names."""

import functools
import glob
import logging
import os
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from ..config.data_schema import DataSettings
from ..config.presets import load_preset
from ..errors import UserError
from ..formats.options import FORMATS, parse_file_name
from ..formats.records import NoDocumentsError
from ..formats.streams import SourceFile
from ..storage.files import get_cache_directory
from .dataset import MANIFEST_FILE, VALIDATION_FILE
from .documents import CODE_EXTENSIONS, SUPPORTED_FORMATS, DocumentReader

logger = logging.getLogger(__name__)

# These files are skipped in a directory, but read if `data.source` or `data.files` names them.
METADATA_FILE = re.compile(
    r"(?i)(readme|licen[sc]e|copying|notice|changelog|makefile|dockerfile|_success|\w+sums)(\.(txt|md))?"
    r"|(vocab|merges)\.txt|(dataset_infos?|dataset_dict|state|vocab|tokenizer\w*)\.json|cache-\w+\.arrow"
)
CORPUS_EXTENSIONS = {*FORMATS, "", "txt", "text", "raw", "tokens", "train", "utf8"}
# In a directory, a file with any other extension is read only if it starts with a document.
DOCUMENT_EXTENSIONS = {"jsonl", "ndjson", "txt", "parquet", "arrow", "md", "markdown", *CODE_EXTENSIONS}
# What the commands write into a run directory, which may be the source's directory itself.
RUN_ENTRY = re.compile(
    r"config\.yaml|(summary|corpus_size)\.json|metrics\.jsonl"
    r"|checkpoints|template|model|glue|finetuning|snapshots|report|wandb"
)
CACHE_ENTRY = re.compile(r"digests|corpus-\w+")


class LocalFiles(NamedTuple):
    stats: dict[str, os.stat_result]  # by absolute path, sorted
    directory: Path | None = None  # set if the files were found in it, and not named by the user
    skipped_names: tuple[str, ...] = ()


def find_local_files(source: str, data: DataSettings) -> LocalFiles:
    """Select by name, without opening a file."""
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return LocalFiles({str(path): path.stat()})
    if not path.is_dir():
        paths = glob.glob(os.path.expanduser(source), recursive=True)  # noqa: PTH111, PTH207 (may be absolute)
        root = next(parent for parent in path.parents if parent.exists())
        stats = _stat_files(_drop_output_files([Path(name).absolute() for name in paths], root))
    elif not (stats := _stat_files(_drop_output_files(list(path.glob(data.files)), path)) if data.files else {}):
        # A preset's glob selects the training files in a local copy of its dataset, and may match nothing elsewhere.
        if data.files not in (None, load_preset("data", data.preset).get("data.files")):
            raise UserError(f"data.files={data.files} matches nothing in {source}. Check the pattern.")
        return _list_directory(path)
    if not stats:
        raise UserError(f"data.source={source} matches no file. Check the path.")
    return LocalFiles(stats)


def select_corpus_files(found: LocalFiles, data: DataSettings, log_skipped: bool = False) -> list[SourceFile]:
    """Of a directory's files, omit those that hold no documents."""
    files = []
    errors = []
    for path, stat in found.stats.items():
        file = SourceFile(path, stat.st_size)
        is_probed = found.directory and parse_file_name(path).extension not in DOCUMENT_EXTENSIONS
        if is_probed and isinstance(error := probe_file(DocumentReader(file, data)), NoDocumentsError):
            errors.append(error)
        else:
            files.append(file)
    if not files:
        raise errors[0]
    if log_skipped and errors:
        logger.warning("Skipping %d file(s) without documents, such as %s", len(errors), errors[0])
    if log_skipped and found.skipped_names:
        logger.info("Skipping %d other file(s), such as %s", len(found.skipped_names), found.skipped_names[-1])
    return files


def probe_file(reader: DocumentReader) -> UserError | None:
    """Return the error that reading the first document gives."""
    try:
        with closing(reader.read_documents()) as documents:
            next(documents, None)
    except UserError as error:
        return error
    return None


def _stat_files(paths: list[str]) -> dict[str, os.stat_result]:
    stats = {}
    for path in sorted(paths, key=lambda path: path.split(os.sep)):  # noqa: PTH206 (`Path` is ten times slower)
        try:
            stats[path] = os.stat(path)  # noqa: PTH116
        except FileNotFoundError:
            remedy = "Restore the target, or remove the link."
            raise UserError(f"{path} is a symbolic link to a missing target. {remedy}") from None
    return {path: stat for path, stat in stats.items() if S_ISREG(stat.st_mode)}


def _list_directory(directory: Path) -> LocalFiles:
    """Source code is part of the corpus only where it outweighs the other files, so a script beside a corpus is not."""
    stats = _stat_files(_walk_directory(directory))
    text_bytes = 0
    code_bytes = 0
    extensions = {}
    for path, stat in stats.items():
        if not METADATA_FILE.fullmatch(name := path.rpartition(os.sep)[2]):
            extensions[path] = extension = parse_file_name(name).extension
            text_bytes += stat.st_size * (extension in CORPUS_EXTENSIONS)
            code_bytes += stat.st_size * (extension in CODE_EXTENSIONS)
    included = CORPUS_EXTENSIONS | (CODE_EXTENSIONS if code_bytes > text_bytes else set())
    skipped_names = tuple(path.rpartition(os.sep)[2] for path in stats if extensions.get(path) not in included)
    if not stats:
        raise UserError(f"data.source={directory} matches no file. Check the path.")
    if len(skipped_names) == len(stats):
        raise UserError(
            f"{directory} has no file of a known format, only such as {skipped_names[-1]}. {SUPPORTED_FORMATS} "
            "To read text files with another extension, name them in a quoted glob."
        )
    return LocalFiles(
        {path: stats[path] for path in stats if extensions.get(path) in included}, directory, skipped_names
    )


def _walk_directory(directory: Path) -> list[str]:
    """Follow symbolic links, visiting each directory once. Of a saved `DatasetDict`, take the train split."""

    def raise_error(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    paths = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True, onerror=raise_error):
        if (resolved := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        is_output = _build_output_test(resolved)
        if "dataset_dict.json" in names and "train" in subdirectories:
            subdirectories[:] = ["train"]
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and not is_output(name))
        prefix = os.path.join(parent, "")  # noqa: PTH118
        paths += [prefix + name for name in names if name[0] != "." and not is_output(name)]
    return paths


def _drop_output_files(paths: list[Path], root: Path) -> list[str]:
    """Omit what a command wrote into `root` or a directory below it."""
    get_test = functools.cache(_build_output_test)

    @functools.cache
    def is_output(path: Path) -> bool:
        return path not in (root, path.parent) and (bool(get_test(path.parent)(path.name)) or is_output(path.parent))

    return [str(path) for path in paths if not is_output(path)]


def _build_output_test(directory: Path) -> Callable[[str], object]:
    """Return a test of whether a command wrote an entry of `directory`."""

    def has_files(*names: str) -> bool:
        return all((directory / name).exists() for name in names)

    def starts_with(name: str, start: bytes) -> bool:
        if not (directory / name).is_file():
            return False
        with (directory / name).open("rb") as file:
            return file.read(len(start)) == start

    if has_files(MANIFEST_FILE, VALIDATION_FILE) or has_files("config.json", "model.safetensors"):
        return bool
    if directory.resolve() == get_cache_directory().resolve():
        return CACHE_ENTRY.fullmatch
    is_run = starts_with("config.yaml", b"format: run") or starts_with("summary.json", b'{"format": "summary"')
    if is_run or has_files("corpus_size.json") or has_files("glue/model.json"):
        return RUN_ENTRY.fullmatch
    return "report".__eq__ if has_files("report/index.html") else lambda name: False
