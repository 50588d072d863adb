"""Which files of a repository a model needs, and getting them: from the cache, if it has all."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from omni_cpp._native import loading
from omni_cpp.errors import ModelError
from omni_cpp.models import hub, layout

_CHECKPOINT_FILES = ("*.json", "*.safetensors", "*.jinja", "merges.txt")
_CHECKPOINT_ASSETS = (layout.CLIP, "assets/token2wav/*")
_INDEX = "model.safetensors.index.json"

_log = logging.getLogger("omni_cpp")


def fetch_model(
    repository: str, quant: str | None, parts: Sequence[str], revision: str | None, update: bool
) -> Path:
    """A folder with the `parts` of a GGUF set, or a whole checkpoint, and the default voice.

    With `update`, the Hub is asked for the revision's newest commit even if the cache has one.
    """

    def select(names: Collection[str]) -> list[str]:
        return _model_files(repository, names, quant or loading.DEFAULT_QUANT, parts)

    def needed(snapshot: hub.Snapshot) -> list[str]:
        return select(snapshot.listing() or _implied_names(snapshot, quant))

    def needed_with_any_decoder(snapshot: hub.Snapshot) -> list[str]:
        names = snapshot.listing() or _implied_names(snapshot, quant)
        absent = [files for files in loading.list_decoders(names) if not snapshot.holds(files)]
        return select(set(names).difference(*absent))

    if not update and (folder := _find(repository, revision, needed)):
        return folder
    try:
        folder = hub.download(repository, select, revision)
    except hub.Unreachable:
        if update or not (folder := _find(repository, revision, needed_with_any_decoder)):
            raise
        _log.warning("the Hub cannot be reached, so a decoder that is in the cache stands in")
        return folder
    try:
        fetch_default_voice(folder)
    except ModelError as error:
        _log.warning("the default voice was not fetched (%s)", error)
    return folder


def fetch_checkpoint(repository: str, revision: str | None) -> Path:
    """The PyTorch weights, even of a repository that has GGUF files too."""

    def select(names: Collection[str]) -> list[str]:
        return _checkpoint_files(repository, names)

    found = _find(repository, revision, lambda x: select(x.listing() or _implied_names(x, None)))
    return found or hub.download(repository, select, revision)


def fetch_adapter(repository: str, update: bool) -> Path:
    def select(names: Collection[str]) -> list[str]:
        weights = [name for name in layout.ADAPTER_WEIGHTS if name in names]
        if not (weights and layout.ADAPTER_CONFIG in names):
            raise ModelError(
                f"{repository}: it lacks {layout.ADAPTER_CONFIG} or {layout.ADAPTER_WEIGHTS[0]}; "
                "give the repository of a PEFT adapter"
            )
        beside = (layout.ADAPTER_TOWERS, "tokenizer.json", "tokenizer_config.json")
        return [layout.ADAPTER_CONFIG, weights[0], *(name for name in beside if name in names)]

    found = _find(repository, None, lambda each: select(each.listing() or each.present()))
    return found if found and not update else hub.download(repository, select)


def cached_asset(name: str) -> Path | None:
    """One file of OpenBMB's checkpoint, if it has been fetched."""
    paths = (snapshot.folder / name for snapshot in hub.snapshots(layout.CHECKPOINT))
    return next((path for path in paths if path.is_file()), None)


def fetch_asset(name: str) -> Path:
    """One file of OpenBMB's checkpoint."""

    def select(names: Collection[str]) -> list[str]:
        if name not in names:
            raise ModelError(f"{layout.CHECKPOINT}: it has no {name}; upgrade omni-cpp")
        return [name]

    return cached_asset(name) or hub.download(layout.CHECKPOINT, select) / name


def fetch_default_voice(folder: Path) -> None:
    """Brings what a model's folder lacks of OpenBMB's voice into the cache."""

    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    speaks = has(layout.TTS, *layout.TOKEN2WAV_SOURCES)
    names = [layout.CLIP] if speaks or has(layout.AUDIO) else []
    if speaks and not has(layout.PROMPT_CACHE) and find_spec("onnxruntime"):
        names += [layout.SPEECH_TOKENIZER, layout.SPEAKER_ENCODER]
    for name in names:
        if not has(name):
            fetch_asset(name)


def no_model(where: object, names: Collection[str]) -> ModelError:
    if layout.ADAPTER_CONFIG in names:
        return ModelError(f"{where}: it is an adapter, and no whole model; give it to --lora")
    return ModelError(
        f"{where}: it has neither a decoder's .gguf file nor a checkpoint's config.json; "
        "download or convert the model again"
    )


def _find(
    repository: str, revision: str | None, needed: Callable[[hub.Snapshot], list[str]]
) -> Path | None:
    for snapshot in hub.snapshots(repository, revision):
        with suppress(ModelError):  # this commit has no such model, and a newer one may
            if snapshot.holds(needed(snapshot)):
                if not snapshot.is_current:
                    _log.info(
                        "using the earlier commit %.8s of %s; `omni-cpp models pull` updates it",
                        snapshot.folder.name,
                        repository,
                    )
                return snapshot.folder
    return None


def _checkpoint_files(repository: str, names: Collection[str]) -> list[str]:
    def matching(patterns: Sequence[str], candidates: Collection[str]) -> list[str]:
        return [name for name in candidates if any(fnmatchcase(name, x) for x in patterns)]

    if "config.json" not in names:
        raise ModelError(f"{repository}: has no config.json; give a Hugging Face checkpoint")
    top = [name for name in names if "/" not in name]
    # Assets first: a checkpoint whose download stopped short of them would pass for whole.
    return matching(_CHECKPOINT_ASSETS, names) + matching(_CHECKPOINT_FILES, top)


def _model_files(
    repository: str, names: Collection[str], quant: str, parts: Sequence[str]
) -> list[str]:
    if not loading.list_decoders(names):
        if "config.json" not in names:
            raise no_model(repository, names)
        return _checkpoint_files(repository, names)
    wanted = [name for part in parts for name in layout.PART_FILES.get(part, [])]
    if "audio" in parts or "speech" in parts:
        wanted.append(layout.CLIP)
    if "speech" in parts and layout.PROMPT_CACHE not in names:
        wanted += [layout.SPEECH_TOKENIZER, layout.SPEAKER_ENCODER]
    decoder = loading.choose_decoder(names, quant, repository) if "decoder" in parts else []
    return [name for name in wanted if name in names] + decoder


def _implied_names(snapshot: hub.Snapshot, quant: str | None) -> set[str]:
    """For a snapshot that was fetched file by file: its files, and those that they call for."""
    names = set(snapshot.present())
    if "config.json" in names and not loading.list_decoders(names):
        names |= {
            "tokenizer_config.json",
            "merges.txt" if "vocab.json" in names else "tokenizer.json",
        }
        try:
            names.update(json.loads((snapshot.folder / _INDEX).read_bytes())["weight_map"].values())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            names.add("model.safetensors")
        if snapshot.repository == layout.CHECKPOINT:
            names |= {"tokenizer.json", layout.CLIP, *layout.TOKEN2WAV_SOURCES}
        return names

    is_omni = any(layout.OMNI_NAME in name or name in layout.PARTS for name in names)
    if is_omni:
        names.update(layout.PARTS)
    if snapshot.repository == layout.OFFICIAL:
        names.add(layout.PROMPT_CACHE)
    if quant or snapshot.repository == layout.OFFICIAL:
        quant = quant or loading.DEFAULT_QUANT
        if not any(loading.is_named_for(x[0], quant) for x in loading.list_decoders(names)):
            names.add(f"{layout.OMNI_NAME}-{quant}.gguf")
    return names
