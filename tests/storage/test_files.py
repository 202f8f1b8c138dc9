import os
import resource
import stat

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from cramming_sas.errors import UserError
from cramming_sas.storage.files import write_atomically

WRITERS = {
    "python": lambda path: path.write_bytes(bytes(10_000)),
    "safetensors": lambda path: save_file({"weight": np.zeros(10_000)}, path),
    "tokenizers": lambda path: Tokenizer(models.WordLevel({str(i): i for i in range(2000)}, "0")).save(str(path)),
}


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_nested_files_follow_the_umask(tmp_path, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        with write_atomically(tmp_path / "model") as directory:
            (directory / "nested").mkdir(parents=True)
            for name, write_file in WRITERS.items():
                write_file(directory / "nested" / name)
    finally:
        os.umask(previous_umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("model/nested/*")}
    assert modes == dict.fromkeys(WRITERS, expected_mode)


@pytest.mark.parametrize("library", WRITERS)
def test_exceeded_size_limit_is_a_user_error_and_keeps_the_old_file(tmp_path, library):
    target = tmp_path / "file"
    target.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*file: .*Free disk"), write_atomically(target) as path:
            WRITERS[library](path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_exclusive_write_rejects_a_file_created_concurrently(tmp_path):
    target = tmp_path / "file"
    with pytest.raises(UserError, match="nothing is overwritten"), write_atomically(target, overwrite=False) as path:
        path.write_text("second")
        target.write_text("first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
