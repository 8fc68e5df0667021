import functools
import socket
import sys

import pytest
import torch

from plumbing.data import shapes
from tools import launch, variant

from .helpers import create_segmentation_directory

generate_shapes = shapes.generate_shapes
torch.set_num_threads(1)  # the tests run in a process per core


@functools.cache
def generate_few_shapes(count, segmentation, seed):
    return generate_shapes(24 if seed else 80, segmentation, seed)


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch, tmp_path):
    """Each test runs in a temporary directory, on small shapes data sets, and can resolve only the loopback address."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(shapes, "generate_shapes", generate_few_shapes)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / ".torch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a test may edit a script twice within a second


@pytest.fixture
def dataset_directory(tmp_path):
    return create_segmentation_directory(tmp_path / "mine")


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Jobs train in the test's process, which has already imported torch."""

    def run_jobs(jobs, cpu_job_count):
        for directory, command in jobs.items():
            variant.main([*command, "--out", str(directory)])

    monkeypatch.setattr(launch, "run_jobs", run_jobs)
