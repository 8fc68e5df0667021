"""Training many runs, for tools.ablate and tools.compare. A command is a script's name, then its flags."""

import argparse
import ast
import functools
import hashlib
import json
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

import common
import plumbing
from common import UsageError
from plumbing.config import BaseSettings, get_hyperparameters
from plumbing.data.auto_settings import get_source_defaults
from plumbing.data.datasets import locate_dataset
from plumbing.data.images import IMAGE_EXTENSIONS
from plumbing.data.layouts import walk_files
from plumbing.files import read_json

from . import variant

Command = list[str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3, help="runs per setting (default: 3)")
    parser.add_argument("--first-seed", type=int, default=0, help="the seeds count up from this (default: 0)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="parallel runs on the CPU (default: cores)")


def get_seeds(args: argparse.Namespace, extra_flags: list[str]) -> range:
    if min(args.seeds, args.jobs) < 1:
        raise UsageError("--seeds and --jobs must be 1 or more.")
    if conflicts := {"--seed", "--resume"} & {word.partition("=")[0] for word in extra_flags}:
        raise UsageError(f"{min(conflicts)} would make every run the same. Use --seeds and --first-seed.")
    return range(args.first_seed, args.first_seed + args.seeds)


def create_subprocess_environment() -> dict[str, str]:
    """A subprocess must import the same scripts and tools as this process, installed or not."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def parse_config(command: Command) -> BaseSettings:
    _, config = variant.parse_command(command)
    config.set_inferred(**get_source_defaults(config))
    return config


@functools.cache
def hash_source(source: bytes) -> str:
    """Comments and formatting do not change the hash."""
    return hashlib.sha1(ast.dump(ast.parse(source)).encode()).hexdigest()


def hash_code(script: ModuleType) -> list[str]:
    """Of the script, the modules in its directory that it imports, common.py and all of plumbing."""
    script_path = Path(str(script.__file__))
    paths = {script_path, Path(common.__file__), *Path(plumbing.__file__).parent.rglob("*.py")}
    for node in ast.walk(ast.parse(script_path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] + [getattr(node, "module", "")]
            paths |= {script_path.parent / f"{name}.py" for name in names}
    return sorted(hash_source(path.read_bytes()) for path in paths if path.exists())


def stat_input_files(config: BaseSettings) -> list[tuple[str, int, int]]:
    """The path, size and modification time of each of the user's files that the run reads."""
    paths: list[Path] = []
    for path in map(Path, (config.dataset, config.split, config.unlabeled, config.weights)):
        if path.is_absolute() and path.exists():  # read_flags makes paths absolute, and leaves keywords as they are
            paths += walk_files(path, (*IMAGE_EXTENSIONS, "txt", "csv", "pt")) if path.is_dir() else [path]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def get_run_name(command: Command) -> str:
    """It has a hash of the settings, the code and the data, so that tables share runs and never reuse a stale one."""
    script = variant.import_script(command[0])
    config = parse_config(command)
    patches = [text for name, text in variant.PATCHES.items() if hasattr(config, name)]
    inputs = [get_hyperparameters(config), config.precision, hash_code(script), patches, stat_input_files(config)]
    digest = hashlib.sha1(json.dumps(inputs, default=str).encode()).hexdigest()
    return f"{script.__name__}{'-supervised' * config.supervised}-seed{config.seed}-{digest[:10]}"


def run_job(directory: Path, command: Command, device_flags: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    flags = [*command[1:], "--out", str(directory)]
    if (directory / "config.json").exists():
        flags = ["--resume", str(directory)]
    environment = create_subprocess_environment()
    if not torch.cuda.is_available():
        environment["OMP_NUM_THREADS"] = "1"  # so that scores do not depend on the core count

    log_path = directory / "output.txt"
    with log_path.open("ab") as log:
        arguments = [sys.executable, "-m", variant.__name__, command[0], *device_flags, *flags]
        process = subprocess.run(arguments, stdout=log, stderr=log, env=environment)
    if process.returncode:
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"a run failed ({last_line.removeprefix('error: ')}). See {log_path}.")


def run_jobs(jobs: dict[Path, Command], cpu_job_count: int) -> None:
    """One run at a time per GPU, or `cpu_job_count` on the CPU. Finished runs are reused; unfinished ones resume."""
    pending = [directory for directory in jobs if not (directory / "result.json").exists()]
    if len(pending) < len(jobs):
        print(f"Reusing {len(jobs) - len(pending)} of {len(jobs)} runs: their settings, code and data are unchanged.")

    # Download first, so that parallel runs do not each fetch and extract an archive.
    for config in (parse_config(jobs[directory]) for directory in pending):
        if config.dataset in common.SOURCES:
            locate_dataset(common.SOURCES[config.dataset], Path(config.data_dir))

    gpu_count = torch.cuda.device_count()
    free_devices: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    for index in range(gpu_count or cpu_job_count):
        free_devices.put(["--device", f"cuda:{index}"] if gpu_count else ["--workers", "0"])

    def run_on_free_device(directory: Path) -> None:
        device_flags = free_devices.get()
        print(f"Run {pending.index(directory) + 1} of {len(pending)}, in {directory}: {' '.join(jobs[directory])}")
        try:
            run_job(directory, jobs[directory], device_flags)
        finally:
            free_devices.put(device_flags)

    with ThreadPoolExecutor(gpu_count or cpu_job_count) as executor:
        list(executor.map(run_on_free_device, pending))


def read_result(directory: Path) -> common.Result:
    if not (directory / "result.json").exists():
        raise UsageError(f"{directory} holds no finished run. Finish it with --resume.")
    return read_json(directory / "result.json")
