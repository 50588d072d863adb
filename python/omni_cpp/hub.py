"""Fetching from the Hugging Face Hub."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from omni_cpp.errors import ModelError


def fetch(repository: str, select: Callable[[Collection[str]], list[str]]) -> Path:
    """Returns a folder with the files that `select` picks from the repository's names.

    Without a connection, an earlier download serves if there is one.
    """
    import huggingface_hub as hub

    try:
        info = hub.model_info(repository, files_metadata=True, timeout=30)
    except Exception as error:  # the client's own exceptions differ from version to version
        if earlier := _cached(repository):
            return earlier
        raise _failure(repository, error) from None

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    names = select(sizes)
    folder = _cache() / f"models--{repository.replace('/', '--')}" / "snapshots" / str(info.sha)
    _check_room(repository, sum(sizes[name] for name in names if not (folder / name).exists()))
    try:
        for name in names:
            path = hub.hf_hub_download(repository, name)
            folder = Path(path).parents[name.count("/")]
    except Exception as error:
        raise _failure(repository, error) from None
    return folder


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _cached(repository: str) -> Path | None:
    root = _cache() / f"models--{repository.replace('/', '--')}"
    if not (root / "refs/main").is_file():
        return None
    folder = root / "snapshots" / (root / "refs/main").read_text().strip()
    return folder if folder.is_dir() else None


def _check_room(repository: str, needed: int) -> None:
    existing = next(path for path in (_cache(), *_cache().absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise ModelError(
            f"{repository}: the download needs {needed / 1e9:.1f} GB of disk, but {existing} has "
            f"{free / 1e9:.1f} GB free; make room, or set HF_HOME to another disk"
        )


def _failure(repository: str, error: Exception) -> ModelError:
    cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return ModelError(
        f"{repository}: it is not a local path, and cannot be fetched from the Hub "
        f"({cause.strip():.160}); check the name and the connection, or give a local folder"
    )
