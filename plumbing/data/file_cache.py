"""Applying a function to many files in threads, with its results cached on disk until a file changes."""

import hashlib
import marshal
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import PIL
import torch
from tqdm import tqdm

MIN_CACHED_FILE_COUNT = 500  # fewer files are read quickly enough
MIN_FILE_AGE = 2.0  # seconds; a newer file could change again without getting a new timestamp


@contextmanager
def open_cache() -> Iterator[sqlite3.Connection]:
    """A transaction on the cache."""
    path = Path(torch.hub.get_dir(), "teacher-student-files.sqlite")
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, stamp TEXT, result BLOB)")
        yield connection


def compute_code_version() -> str:
    """It changes with the code in this package, with Pillow and with Python."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha1(sources + f"{PIL.__version__} {sys.version}".encode()).hexdigest()[:16]


def get_stamp(path: Path, code_version: str) -> str | None:
    """None if the file's result may not be cached."""
    with suppress(OSError):
        status = path.stat()
        if time.time() - status.st_ctime > MIN_FILE_AGE:
            return f"{code_version} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def map_in_threads(function: Callable[[Path], Any], paths: list[Path], description: str) -> list[Any]:
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(tqdm(executor.map(function, paths), description, len(paths), leave=False, delay=0.5))


def map_files(function: Callable[[Path], Any], paths: list[Path], description: str) -> list[Any]:
    """`function` returns built-in types only. A cache that is locked, corrupt or read-only is skipped."""
    if len(paths) < MIN_CACHED_FILE_COUNT:
        return map_in_threads(function, paths, description)

    code_version = compute_code_version()
    keys = [os.fsencode(f"{function.__name__} {os.path.abspath(path)}") for path in paths]
    stamps = [get_stamp(path, code_version) for path in paths]
    results = {}
    with suppress(sqlite3.Error, OSError), open_cache() as cache:
        for index, parameters in enumerate(zip(keys, stamps, strict=True)):
            for (result,) in cache.execute("SELECT result FROM results WHERE key = ? AND stamp = ?", parameters):
                results[index] = marshal.loads(result)

    missing = [index for index in range(len(paths)) if index not in results]
    results.update(
        zip(missing, map_in_threads(function, [paths[index] for index in missing], description), strict=True)
    )
    rows = [(keys[index], stamps[index], marshal.dumps(results[index])) for index in missing]
    with suppress(sqlite3.Error, OSError), open_cache() as cache:
        cache.executemany("REPLACE INTO results VALUES (?, ?, ?)", rows)
    return [results[index] for index in range(len(paths))]
