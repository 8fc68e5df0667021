"""Downloading a file with a checksum, and extracting a tar archive."""

import hashlib
import http.client
import tarfile
import tempfile
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from ..errors import UsageError
from ..files import atomic_write

TIMEOUT_SECONDS = 20.0  # for a mirror that does not respond


def download_file(urls: Sequence[str], path: Path, algorithm: str, checksum: str) -> Path:
    """Try the mirrors in `urls` in order, unless `path` already matches. `checksum` may be a hex digest's prefix."""
    failures = []
    if path.exists():
        with path.open("rb") as file:
            if hashlib.file_digest(file, algorithm).hexdigest().startswith(checksum):
                return path
        failures.append("the existing file has a different checksum")

    path.parent.mkdir(parents=True, exist_ok=True)
    for url in urls:
        try:
            fetch_url(url, path, algorithm, checksum)
            return path
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
            if isinstance(error, urllib.error.HTTPError):
                error.close()  # it holds the open response
    raise UsageError(
        f"could not download {path.name} ({'; '.join(failures)}).\n"
        f"Download it manually ({algorithm} {checksum}) to {path}."
    )


def fetch_url(url: str, path: Path, algorithm: str, checksum: str) -> None:
    digest = hashlib.new(algorithm)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, atomic_write(path) as file:
        with tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True, leave=False) as progress_bar:
            while chunk := response.read(2**16):
                file.write(chunk)
                digest.update(chunk)
                progress_bar.update(len(chunk))
        if not digest.hexdigest().startswith(checksum):
            raise OSError("truncated or wrong checksum")


def extract_archive(archive: Path, directory: str) -> None:
    """Atomically extract `directory` from a tar archive into the archive's parent directory."""
    print(f"Extracting {archive}")
    destination = archive.parent / directory
    with (
        tempfile.TemporaryDirectory(prefix=".extracting-", dir=archive.parent) as temporary_directory,
        tarfile.open(archive) as tar,
    ):
        tar.extractall(temporary_directory, filter="data")
        destination.parent.mkdir(exist_ok=True)
        Path(temporary_directory, directory).replace(destination)
