"""Atomic writes, and readers that raise UsageError for a missing or corrupt file."""

import argparse
import json
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from .errors import UsageError


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write to a temporary file and rename it to `path`, so that a crash or a full disk leaves no partial file."""
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, default=str))


def read_text(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path} ({error}). It must be a text file encoded as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{path} is missing or corrupt. Pass the output directory of a run.") from error


def load_tensors(path: Path) -> dict[str, Any]:
    """Load tensors and primitive values onto the CPU, without executing code from the file."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts often save their flags
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a corrupt pickle can raise any exception
        raise UsageError(
            f"{path} is missing, corrupt or not a PyTorch weights file ({type(error).__name__}). Check the path."
        ) from error


def escape_csv_formula(cell: str) -> str:
    """Prefix a quote to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
