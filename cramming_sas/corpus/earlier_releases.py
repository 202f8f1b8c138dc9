"""What the cache keys of earlier releases covered. A run that was started on such a corpus finds it by that key."""

import glob
import re
from pathlib import Path

from ..config.data_schema import DataSettings
from ..errors import UserError
from ..formats.options import FORMATS, parse_file_name
from ..formats.streams import SourceFile, open_file
from .documents import CODE_EXTENSIONS, DocumentReader
from .local_files import LocalFiles, probe_file
from .sources import spread_evenly

FILE_FORMAT = re.compile(r"\.(?:(jsonl|ndjson|json|txt)(?:\.(gz|zst|zstd))?|parquet)$")
METADATA_FILE = re.compile(r"(^|/)(\.|(readme|licen[sc]e|vocab|merges)\.txt$)|\.json$")


def list_version1_files(source: str, data: DataSettings) -> list[tuple[list[tuple[str, str]], Path]]:
    """Return each file's suffixes and path."""
    root = Path(source).expanduser()
    if not root.is_dir():
        paths = [root] if root.is_file() else list(map(Path, glob.glob(str(root), recursive=True)))  # noqa: PTH207
    elif not (paths := list(root.glob(data.files)) if data.files else []):
        names = {path: path.relative_to(root).as_posix().lower() for path in root.rglob("*")}
        paths = [path for path, name in names.items() if FILE_FORMAT.search(name) and not METADATA_FILE.search(name)]
    files = spread_evenly(sorted(path for path in paths if path.is_file()))
    return [(FILE_FORMAT.findall(path.name.lower()), path) for path in files]


def restrict_to_version2(found: LocalFiles) -> LocalFiles:
    """Version 2 skipped source code, CoNLL and FASTA in a directory."""
    added = CODE_EXTENSIONS | {extension for extension, name in FORMATS.items() if name in ("conll", "fasta")}
    stats = {path: stat for path, stat in found.stats.items() if parse_file_name(path).extension not in added}
    return found._replace(stats=stats) if found.directory and stats else found


def has_new_reading(file: SourceFile, data: DataSettings) -> bool:
    """Return whether version 2 may have read other documents from `file`. A remote file is judged by its name."""
    reader = DocumentReader(file, data)
    if reader.is_code or reader.format in ("markdown", "conll", "fasta", "tsv"):
        return True
    if reader.codec in ("bz2", "xz") and not file.is_remote:  # a corrupt one was read only in part
        return True
    if file.is_remote or reader.format not in ("text", "csv"):
        return False
    if reader.format == "csv":
        return bool(probe_file(reader) or (reader.header and reader.header.delimiter == "\t"))
    try:
        with reader.translate_errors(), open_file(file) as raw:
            reader.check_head(head := reader.read_head(raw))
    except UserError:
        return True
    # A first line with the column's name between delimiters made a text file a table.
    cells = re.split("[\t,;]", head.partition("\n")[0])
    return len(cells) > 1 and data.column.lower() in [cell.strip('" \r').lower() for cell in cells]
