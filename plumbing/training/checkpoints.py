"""checkpoint.pt: what it contains, restoring from it, and writing it while training continues."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..config import RUNTIME_SETTINGS
from ..data.datasets import SOURCES
from ..data.examples import Example, get_max_side
from ..errors import UsageError
from ..files import atomic_write, load_tensors
from .migration import FORMAT_VERSION, migrate_ensemble_buffer, migrate_run
from .state import History, TrainingData

SAVE_INTERVAL = 120.0  # seconds


def load_checkpoint(path: Path) -> dict[str, Any]:
    """A run's checkpoint, given the file or its directory. Any other file of weights is returned unchanged."""
    checkpoint = load_tensors(path / "checkpoint.pt" if path.is_dir() else path)
    return migrate_run(checkpoint, path) if "format" in checkpoint else checkpoint


def compute_fingerprint(examples: list[Example]) -> str:
    """A hash of every name, image and label, independent of the data set's path."""
    entries = [(example.name, example.digest, example.label_digest) for example in examples]
    return hashlib.sha1(ascii(entries).encode()).hexdigest()


def pack_sources(examples: list[Example]) -> dict[str, Any]:
    """What identifies the source of each training image."""
    thumbnails = np.frombuffer(b"".join(example.thumbnail for example in examples), np.uint8)
    return {
        "names": json.dumps([(example.name, example.subdirectory) for example in examples]),
        "thumbnails": torch.tensor(thumbnails),
    }


def unpack_training_images(checkpoint: dict[str, Any]) -> list[Example]:
    """The images that the run trained on, without their files: some have only a digest, the others only a source."""
    digests = checkpoint["learnt"].tolist() if "learnt" in checkpoint else []
    examples = [Example("", Path(), digest=digest) for digest in digests]
    if "sources" in checkpoint and (names := json.loads(checkpoint["sources"]["names"])):
        thumbnails = checkpoint["sources"]["thumbnails"].view(len(names), -1).numpy()
        for (name, subdirectory), thumbnail in zip(names, thumbnails, strict=True):
            examples.append(Example(name, Path(), thumbnail=thumbnail.tobytes(), subdirectory=subdirectory))
    return examples


def get_random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"])


def restore_tensor(tensor: Tensor, stored: Tensor) -> None:
    migrate_ensemble_buffer(tensor, stored)
    if tensor.shape != stored.shape:  # copy_ would broadcast
        raise ValueError(f"expected shape {tensor.shape}, got {stored.shape}")
    tensor.detach().copy_(stored)


class Checkpointer:
    """Converts between a run's live state and the content of its checkpoint."""

    def __init__(self, data: TrainingData, state: dict[str, Any], scaler: torch.amp.GradScaler, reported: str) -> None:
        if not hasattr(state.get("student"), "backbone"):
            raise UsageError(
                "Run needs student=common.build_network(config, data), or for your own network, "
                "common.build_network(config, data, YourClass)."
            )
        self.data = data
        self.state = state
        self.scaler = scaler
        self.reported = reported
        self.custom_network: str = getattr(state["student"].backbone, "name", "")
        self.fingerprint = compute_fingerprint(data.labeled + data.unlabeled + data.val)
        digests = {example.digest for example in data.labeled + data.unlabeled} - {0}
        self.training_digests = digests | data.pretraining_digests
        self.labeled_side = get_max_side(data.labeled)
        self.sources = pack_sources([] if data.config.dataset in SOURCES else data.labeled + data.unlabeled)

        reserved_names = self.get_metadata(History())
        for name, item in state.items():
            if not isinstance(item, Tensor) and not hasattr(item, "state_dict"):
                raise UsageError(
                    f"Run state {name!r} must be a Tensor or have state_dict(), got {type(item).__name__}."
                )
            if name in reserved_names:
                raise UsageError(f"Run state {name!r} has the name of a checkpoint entry. Rename it.")

    def get_metadata(self, history: History) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "config": json.loads(json.dumps(asdict(self.data.config), default=str)),
            "task": self.data.config.task,
            "classes": self.data.classes.to_dict(),
            "own_network": self.custom_network,
            "report": self.reported,
            "count": len(self.data.labeled) + len(self.data.unlabeled),
            "fingerprint": self.fingerprint,
            "learnt": torch.tensor(sorted(self.training_digests), dtype=torch.long),
            "sources": self.sources,
            "labeled_side": self.labeled_side,
            "log": list(history.rows),
            "per_class": history.per_class,
            "seconds": history.elapsed_seconds,
            "random": get_random_state(self.data.device),
            "scaler": self.scaler.state_dict(),
        }

    def snapshot_state(self, history: History) -> dict[str, Any]:
        """A copy on the CPU, which later steps do not change."""
        state = {name: item if isinstance(item, Tensor) else item.state_dict() for name, item in self.state.items()}
        return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), state | self.get_metadata(history))

    def check_unchanged(self, checkpoint: dict[str, Any], directory: Path) -> None:
        """A run continues only with the script, the data and the settings that it started with."""
        if missing := self.state.keys() - checkpoint.keys():
            raise UsageError(f"{directory} has no {min(missing)}, so another script wrote it. Resume it with that one.")

        current = self.get_metadata(History())
        if any(checkpoint.get(name, current[name]) != current[name] for name in ("count", "classes", "fingerprint")):
            raise UsageError(
                f"the images, masks or classes have changed since {directory} started. Restore them or start a new run."
            )
        for name, value in checkpoint["config"].items():
            if name not in (*RUNTIME_SETTINGS, "dataset", "unlabeled") and current["config"].get(name, value) != value:
                raise UsageError(f"{directory} started with {name}={value}. Restore that setting or start a new run.")

    def restore_state(self, directory: Path) -> History:
        checkpoint = load_checkpoint(directory)
        self.check_unchanged(checkpoint, directory)
        for name, item in self.state.items():
            try:
                if isinstance(item, Tensor):
                    restore_tensor(item, checkpoint[name])
                else:
                    item.load_state_dict(checkpoint[name])
            except (RuntimeError, ValueError):
                raise UsageError(
                    f"the {name} in {directory} does not match this script's. Resume with the code that wrote it."
                ) from None

        if checkpoint["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(checkpoint["scaler"])
        if "learnt" in checkpoint:
            self.training_digests |= set(checkpoint["learnt"].tolist())
        set_random_state(checkpoint["random"], self.data.device)
        return History(checkpoint["log"], checkpoint["per_class"], time.perf_counter() - checkpoint["seconds"])


class CheckpointWriter:
    """Holds the last finished epoch in memory, and writes it in a thread at intervals and when the run stops."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending: dict[str, Any] = {}
        self.next_write_time = 0.0  # the first epoch is written at once, so that a full disk is detected early
        self.executor = ThreadPoolExecutor(1)
        self.future = self.executor.submit(lambda: None)

    def write_if_due(self) -> None:
        if time.monotonic() >= self.next_write_time:
            self.start_write()

    def flush(self) -> None:
        self.start_write()
        self.future.result()

    def start_write(self) -> None:
        self.future.result()  # waits for the previous write, and raises its error
        if self.pending:
            self.future = self.executor.submit(self.write_checkpoint, self.pending)
            self.pending = {}
            self.next_write_time = time.monotonic() + SAVE_INTERVAL

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        try:
            with atomic_write(self.path) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError):
            raise UsageError(f"could not write {self.path}. Free some disk space, then use --resume.") from None
