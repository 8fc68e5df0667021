"""Time the real scripts on synthetic files, beside a conventional implementation (tools/reference_step.py).

Each measurement runs in a new process. Flags that are not listed here go to the scripts, not to the reference.
"""

import argparse
import json
import math
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import common
from plumbing.data.examples import inspect_files
from plumbing.data.loading import BatchDecoder
from plumbing.training.performance import retain_freed_memory
from plumbing.training.precision import DTYPES, select_precision

from . import trained_run
from .launch import create_subprocess_environment
from .step_timer import UNTIMED_STEPS, get_synchronized_time

HAS_GPU = torch.cuda.is_available()
VOC_FLAGS = "--backbone resnet50 --crop 320 --size 500" if HAS_GPU else "--backbone resnet18 --crop 96 --size 160"
STEP_COLUMNS = ("script", "case", "ms per step", "reference", "ratio", "GiB", "of matmul FLOP/s", "s to the first step")
PREDICTED_IMAGE_COUNT = 1000


def create_voc_like(root: Path, image_count: int = 1000, class_count: int = 21) -> Path:
    """JPEGs of VOC's dimensions and about its file size. After the first 64 they are hard links, to save disk space."""
    rng = np.random.default_rng(0)
    directory = root / f"{image_count}-images-{class_count}-classes"
    if directory.exists():
        return directory
    for subset, count in (directory / "train", 64), (directory / "val", 32):
        (subset / "images").mkdir(parents=True)
        (subset / "masks").mkdir()
        for index in range(count):
            image = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((500, 375))
            image.save(subset / f"images/{index}.jpg", quality=90)
            mask = Image.fromarray(rng.integers(class_count, size=(6, 8), dtype=np.uint8))
            mask.resize(image.size, Image.Resampling.NEAREST).save(subset / f"masks/{index}.png")
    for index in range(64, image_count):
        os.link(directory / f"train/images/{index % 64}.jpg", directory / f"train/images/{index}.jpg")
    return directory


def create_cifar_like(root: Path) -> None:
    rng = np.random.default_rng(0)
    directory = root / common.SOURCES["cifar10"].directory
    directory.mkdir(exist_ok=True)
    counts = {f"data_batch_{number}": 1000 for number in range(1, 6)} | {"test_batch": 100}
    for name, cpu_count in counts.items():
        count = 10_000 if HAS_GPU else cpu_count
        images = rng.integers(256, size=(count, 3072), dtype=np.uint8)
        content = {"data": images, "labels": [index % 10 for index in range(count)]}
        (directory / name).write_bytes(pickle.dumps(content, protocol=4))


def measure_matmul_flops() -> float:
    """FLOP/s of one large matrix product, in the precision that runs use on this device."""
    side = 8192 if HAS_GPU else 2048
    device = common.Settings.device
    matrix = torch.randn(side, side, device=device, dtype=DTYPES[select_precision(device, "auto")])
    durations = []
    for _ in range(5):
        start_time = get_synchronized_time()
        matrix @ matrix
        durations.append(get_synchronized_time() - start_time)
    return 2 * side**3 / min(durations)


def time_forward_passes(run_directory: Path, image_directory: Path) -> float:
    """Seconds that the network alone needs for those images, from the mean over a sample of them."""
    run = trained_run.load_run(run_directory)
    examples = trained_run.list_inputs(run_directory, image_directory, None, run)
    sample = examples[:128]
    inspect_files(sample)
    batches = BatchDecoder(sample, run.classes, run.config, training=False).iterate_by_size()
    inputs = [common.to_float_images(batch.images.to(run.config.device)) for batch in batches]

    retain_freed_memory()
    run.model(inputs[0])
    start_time = get_synchronized_time()
    for images in inputs:
        run.model(images)
    return (get_synchronized_time() - start_time) * len(examples) / len(sample)


def print_row(*cells: str) -> None:
    print("| " + " | ".join("" if cell.startswith("nan") else cell for cell in cells) + " |")


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


class Benchmark:
    def __init__(self, root: Path, step_count: int, flags: list[str]) -> None:
        self.root = root
        self.step_count = step_count
        self.run_count = 0
        self.flags = ["--compile", "on" if HAS_GPU else "auto", *flags]  # these runs are too short for auto
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"), "TORCH_HOME": str(root / "torch")}
        self.environment = create_subprocess_environment() | caches
        self.matmul_flops = measure_matmul_flops()

    def time_python(self, *arguments: object) -> float:
        """Seconds for a command. One that fails, as by running out of memory, is reported and gives NaN."""
        start_time = time.time()
        command = [sys.executable, *map(str, arguments)]
        environment = self.environment | {"LAUNCH_TIME": str(start_time)}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode:
            print(f"A case failed: {process.stderr.strip()[-2000:] or 'killed'}", file=sys.stderr)
            return math.nan
        return time.time() - start_time

    def time_run(self, script: str, *flags: object, step_count: int = 0, tool: str = "step_timer") -> dict[str, float]:
        """The tool's timings, with NaN for any that it did not measure."""
        self.run_count += 1
        path = self.root / f"{self.run_count}.json"
        schedule = ["--epochs", 1, "--steps-per-epoch", UNTIMED_STEPS + (step_count or self.step_count)]
        if script != "dual_teacher":  # each value of Adam's beta1 is a new CUDA graph, which is rare in a real run
            schedule += ["--ramp-down", 0]
        self.time_python("-m", f"{__package__}.{tool}", path, script, *schedule, *flags, "--out", path.with_suffix(""))
        return defaultdict(lambda: math.nan, json.loads(path.read_text()) if path.exists() else {})

    def prepare_voc(self) -> list[object]:
        return ["--dataset", create_voc_like(self.root), "--weights", "none", *VOC_FLAGS.split()]

    def prepare_cifar(self) -> list[object]:
        create_cifar_like(self.root)
        batch_flags = [] if HAS_GPU else ["--batch-size", "16"]
        return ["--dataset", "cifar10", "--data-dir", self.root, *batch_flags]

    def report_step(self, script: str, case: str, *flags: object, reference: bool = False, step_count: int = 0) -> None:
        timings = self.time_run(script, *flags, *self.flags, step_count=step_count)
        if "flops" not in timings:  # a compiled step cannot be counted
            timings["flops"] = self.time_run(script, *flags, "--eager", step_count=1)["flops"]
        seconds = timings["step"]
        reference_seconds = self.time_run(script, *flags, tool="reference_step")["step"] if reference else math.nan

        utilization = timings["flops"] / seconds / self.matmul_flops
        cells = [f"{1000 * seconds:.2f}", f"{1000 * reference_seconds:.2f}", f"{reference_seconds / seconds:.1f}"]
        cells += [f"{timings['memory']:.1f}", f"{utilization:.0%}", f"{timings['first_step']:.0f}"]
        print_row(script, case, *cells)

    def report_headline(self) -> None:
        print_header(*STEP_COLUMNS)
        self.report_step("mean_teacher", "CIFAR-10", *self.prepare_cifar(), reference=True)
        self.report_step("dual_teacher", "VOC-like", *self.prepare_voc(), reference=True)

    def report_demos(self) -> None:
        """The recipes for a CPU. --small needs timm, and downloads its weights."""
        print_header(*STEP_COLUMNS)
        self.report_step("dual_teacher", "shapes-seg", "--dataset", "shapes-seg", step_count=10 * self.step_count)
        self.report_step("mean_teacher", "shapes-cls", "--dataset", "shapes-cls", step_count=10 * self.step_count)
        self.report_step("dual_teacher", "--small", "--dataset", create_voc_like(self.root), "--small")

    def time_commands(self, image_count: int, class_count: int, recipe: str) -> dict[str, float]:
        """Seconds from the shell to the end, for each command on one data set."""
        run = self.root / f"run-{image_count}"
        flags = ["--dataset", create_voc_like(self.root, image_count, class_count), *recipe.split()]
        flags += ["--epochs", 1, "--steps-per-epoch", self.step_count, *self.flags]
        images = create_voc_like(self.root, PREDICTED_IMAGE_COUNT) / "train/images"
        predict, export, compare = (f"{__package__}.{tool}" for tool in ("predict", "export", "compare"))
        commands: dict[str, list[object]] = {
            "--help": ["dual_teacher", "--help"],
            "train, the first time": ["dual_teacher", *flags, "--out", run],
            "train again": ["dual_teacher", *flags, "--out", f"{run}-again"],
            "resume a finished run": ["dual_teacher", "--resume", run],
            "evaluate": [predict, run],
            "predict": [predict, run, images, "--out", run / "masks"],
            "export": [export, run, "--out", run / "model.onnx"],
            "compare, one seed": [compare, "dual_teacher", "--seeds", 1, *flags, "--out", run / "compare"],
        }
        seconds = {"import torch": self.time_python("-c", "import torch")}
        seconds |= {name: self.time_python("-m", *command) for name, command in commands.items()}
        return seconds | {"predict: the forward passes alone": time_forward_passes(run, images)}

    def report_commands(self) -> None:
        """Needs matplotlib, timm and the packages for ONNX, and downloads DINOv2's weights."""
        small = self.time_commands(100, 3, "--small --weights none")
        large = self.time_commands(20_000, 21, "--small")
        print_header("seconds", "100 images, U-Net", "20,000 images, DINOv2-S")
        for name in small:
            print_row(name, f"{small[name]:.1f}", f"{large[name]:.1f}")


def main(argv: Sequence[str] | None = None) -> None:
    parts = ["headline", "demos", "commands"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=200 if HAS_GPU else 30, help="timed steps (default: %(default)s)")
    args, flags = parser.parse_known_args(argv)
    if args.steps < 1:
        raise common.UsageError("--steps must be 1 or more.")

    with tempfile.TemporaryDirectory() as root:
        benchmark = Benchmark(Path(root), args.steps, flags)
        device = torch.cuda.get_device_name() if HAS_GPU else f"{platform.machine()} CPU"
        teraflops = benchmark.matmul_flops / 1e12
        print(f"{device}, {os.cpu_count()} cores, torch {torch.__version__}, {teraflops:.2f} TFLOP/s")
        for part in args.only:
            getattr(benchmark, f"report_{part}")()


if __name__ == "__main__":
    with common.handle_usage_errors():
        main()
