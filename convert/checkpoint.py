"""A Hugging Face checkpoint, opened and checked, with its large tensors still on disk."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from omni_cpp.errors import ModelError

from .config import Config
from .safetensors_file import read_shards
from .tensors import Weights
from .token2wav import read_guidance_rate
from .torch_file import read_state_dict
from .vocabulary import Vocabulary, read_vocabulary

OMNI_NAME = "MiniCPM-o-4_5"
_MODEL_TYPES = ("minicpmo", "qwen3", "llama")
_SAMPLE_VALUES = 1024


@dataclass(frozen=True)
class Token2Wav:
    flow: Weights
    hift: Weights
    guidance_rate: float


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    weights: Weights
    vocabulary: Vocabulary
    preprocessor: Config = field(default_factory=lambda: Config({}))
    token2wav: Token2Wav | None = None
    assets: dict[str, Path] = field(default_factory=dict)  # by path relative to the checkpoint

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", str)

    def fingerprint(self) -> str:
        """A hash of every tensor's name, its shape, and the values at its start, middle and end.

        It does not depend on the sharding or the stored type. Training moves nearly every value of
        a tensor that it touches, so the samples tell a fine-tuned model from its base.
        """
        sources = [self.weights]
        if self.token2wav:
            sources += [self.token2wav.flow, self.token2wav.hift]
        digest = hashlib.sha256()
        for source in sources:
            for name, tensor in sorted(source.tensors.items()):
                digest.update(f"{name}{tensor.shape}".encode())
                count = min(tensor.size, _SAMPLE_VALUES)
                for start in (0, (tensor.size - count) // 2, tensor.size - count):
                    digest.update(tensor.read(start, start + count).tobytes())
        return digest.hexdigest()[:16]


def open_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists():
        cause = "has no config.json" if folder.is_dir() else "is not a folder"
        raise ModelError(f"{folder}: {cause}; give the folder of a Hugging Face checkpoint")
    config = Config.read(folder / "config.json")
    model_type = config.get("model_type", str)
    config.require("model_type", *_MODEL_TYPES)
    config.require("quantization_config", None)
    if model_type != "minicpmo":
        vocabulary = read_vocabulary(folder)
        _refuse_foreign_text_format(folder, vocabulary)
        return Checkpoint(_model_name(folder), config, read_shards(folder), vocabulary)

    config.require("version", "4.5", 4.5)
    assets = [folder / "assets/HT_ref_audio.wav", *sorted(folder.glob("assets/token2wav/*.onnx"))]
    speaks = config.get("init_tts", bool, True)
    return Checkpoint(
        OMNI_NAME,
        config,
        read_shards(folder),
        read_vocabulary(folder),
        Config.read(folder / "preprocessor_config.json", optional=True),
        _open_token2wav(folder / "assets/token2wav") if speaks else None,
        {path.relative_to(folder).as_posix(): path for path in assets if path.is_file()},
    )


def _open_token2wav(folder: Path) -> Token2Wav:
    paths = (folder / "flow.pt", folder / "hift.pt")
    for path in paths:
        if not path.exists():
            raise ModelError(
                f"{path}: is missing; copy it from openbmb/{OMNI_NAME}, "
                'or set "init_tts": false in config.json to convert without speech'
            )
    flow, hift = (Weights.from_arrays(read_state_dict(path), str(path)) for path in paths)
    return Token2Wav(flow, hift, read_guidance_rate(folder / "flow.yaml"))


def _refuse_foreign_text_format(folder: Path, vocabulary: Vocabulary) -> None:
    marks = ("<|im_start|>", "<|im_end|>")
    if not all(mark in vocabulary.chat_template and mark in vocabulary.added for mark in marks):
        cause = "not ChatML" if vocabulary.chat_template else "missing"
        raise ModelError(
            f"{folder}: its chat template is {cause}; "
            "use an instruction model whose turns run from <|im_start|> to <|im_end|>"
        )
    if not vocabulary.splitter:
        raise ModelError(
            f"{vocabulary.origin}: its way of splitting text is not supported; "
            "use a model with the tokenizer.json of Qwen or of SmolLM"
        )


def _model_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    # The Hub's cache keeps a repository in models--OWNER--NAME/snapshots/COMMIT.
    if folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--"):
        return folder.parents[1].name.rpartition("--")[2]
    return folder.name
