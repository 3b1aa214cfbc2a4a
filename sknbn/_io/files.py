"""Atomic file writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copymode
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move it to `path` if no exception is raised."""
    target_path = Path(path).resolve()
    if not target_path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its directory does not exist.")
    with TemporaryDirectory(dir=target_path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, target_path.name)
        yield temporary_path
        with temporary_path.open("ab") as file:
            os.fsync(file.fileno())
        if target_path.exists():  # preserve the file's permissions
            copymode(target_path, temporary_path)
        temporary_path.replace(target_path)
