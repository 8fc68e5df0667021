"""Errors that the user can correct, reported in one line instead of a traceback."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class UsageError(Exception):
    """An invalid flag, file or argument. The message names the cause and the fix."""


@contextmanager
def handle_usage_errors() -> Iterator[None]:
    """Exit with a one-line message on errors that are not bugs. SIGTERM acts as Ctrl-C, so that a run can save."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)  # a class name may not fit the console's encoding
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except UsageError as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit("\nInterrupted. A run continues from its last finished epoch with --resume.") from None
    except torch.OutOfMemoryError:
        raise SystemExit("error: the GPU is out of memory. Lower --batch-size or --crop.") from None
    except OSError as error:
        raise SystemExit(f"error: {error}. Check the path, its permissions and the free disk space.") from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
