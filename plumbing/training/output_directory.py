"""A run's output directory: its lock and its text files."""

import csv
import io
import itertools
import shlex
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from ..config import BaseSettings
from ..errors import UsageError
from ..files import read_json, write_json, write_text
from .migration import FORMAT_VERSION, check_resumable, migrate_run

LABELED_LIST = "labeled.txt"
VALIDATION_LIST = "validation.txt"
RUN_FILES = ("config.json", LABELED_LIST, VALIDATION_LIST, "log.csv", "checkpoint.pt", "result.json")


def get_script_path(config: BaseSettings) -> Path:
    module = type(config).__module__
    return Path(getattr(sys.modules.get(module), "__file__", None) or f"{module}.py")


def format_resume_command(config: BaseSettings, directory: Path) -> str:
    script = get_script_path(config)
    is_in_working_directory = Path(script.name).resolve() == script.resolve()
    return shlex.join(["python", script.name if is_in_working_directory else str(script), "--resume", str(directory)])


def check_output_directory(config: BaseSettings) -> None:
    if config.out and not config.resume and any(Path(config.out, name).exists() for name in RUN_FILES):
        raise UsageError(f"{config.out} already holds a run. Choose another --out, or continue that run with --resume.")


def create_numbered_directory() -> Path:
    for number in itertools.count(1):
        directory = Path("runs", f"{number:03}")
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def lock_output_directory(config: BaseSettings) -> tuple[Path, BaseFileLock]:
    """The directory, and a lock that the operating system releases however this process ends."""
    directory = Path(config.resume or config.out or create_numbered_directory())
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another run is using {directory}. Wait for it, or choose another --out.") from None
    return directory, lock


def read_config(directory: Path, resume_flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """A run's settings in the current format. With `resume_flags`, also check that the run can be resumed."""
    settings = read_json(directory / "config.json")
    if "labeled_ratio" not in settings:
        raise UsageError(f"{directory / 'config.json'} does not belong to a run. Give a run's output directory.")
    stored = {"format": settings.pop("format", 1), "config": settings}
    if resume_flags is not None:
        check_resumable(stored, resume_flags, directory)
    return migrate_run(stored, directory)["config"]


def write_config(directory: Path, config: BaseSettings) -> None:
    location = {"out": directory.absolute(), "resume": ""}
    write_json(directory / "config.json", {"format": FORMAT_VERSION} | asdict(config) | location)


def write_log(directory: Path, rows: list[dict[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row))
    writer.writeheader()
    writer.writerows({name: round(value, 6) for name, value in row.items()} for row in rows)
    with suppress(PermissionError):  # Excel locks a file that it has open
        write_text(directory / "log.csv", text.getvalue())
