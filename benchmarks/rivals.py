"""The peers, each doing some stages' work at the real sizes. Each imports its own packages."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np

from omni_cpp.bench import DECODER_ROWS

SPEECH_VOCABULARY = 6562
SPEECH_TOKENS = 25
DECODE_PASSES = 5
ENCODER_INPUTS = {"vision": (1, 3, 448, 448), "audio": (1, 80, 100)}
AUDIO_RUNS = 3  # since one is short, and so noisy


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def made_once(path: Path, write: Callable[[Path], object]) -> Path:
    """The file is written in a folder of its own, and appears at `path` once it is whole."""
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder) / path.name)
            (Path(folder) / path.name).replace(path)
    return path


class Peer:
    def __init__(self, name: str, stages: list[str], package: str | None = None) -> None:
        if package and not find_spec(package):
            raise SystemExit(f"{name} needs {package}; install it, or use --without")
        self.name, self.stages = name, stages

    def prepare(self) -> None:
        """Writes the files that `run` needs, which `run` would otherwise do."""

    def run(self) -> dict[str, float]:
        """The seconds of each of `stages`."""
        raise NotImplementedError

    def drop(self, stage: str) -> None:
        self.stages.remove(stage)


class Decoders:
    """The files that llama.cpp and its fork run."""

    def __init__(self, text: Path, cache: Path) -> None:
        self.text, self._cache = text, cache

    @cached_property
    def speech(self) -> Path:
        source = next(self.text.parent.glob("tts/*-tts-*.gguf"))
        target = self._cache / f"{self.text.parent.name}-tts.gguf"
        return made_once(target, partial(write_speech_decoder, source))


class IkLlamaCpp(Peer):
    """Through its own `llama-bench`, which loads the model and warms up in every run."""

    def __init__(self, build: Path, files: Decoders, threads: int) -> None:
        super().__init__("ik_llama.cpp", [*DECODER_ROWS, "tts"])
        places = (build, build / "llama-bench", build / "bin/llama-bench")
        self._program = next(filter(shutil.which, places), None)
        if not self._program:
            raise SystemExit(f"{build} has no llama-bench; build that target of ik_llama.cpp")
        self._files, self._threads = files, threads

    def run(self) -> dict[str, float]:
        seconds = {}
        if set(self.stages) & set(DECODER_ROWS):
            tests = self._bench(self._files.text, "13,79", 16)
            seconds = {"prefill": tests[79, 0], "prefill_audio": tests[13, 0]}
            seconds["decode"] = tests[0, 16] / 16
        if "tts" in self.stages:
            seconds["tts"] = self._bench(self._files.speech, "0", SPEECH_TOKENS)[0, SPEECH_TOKENS]
        return seconds

    def _bench(self, path: Path, prompts: str, tokens: int) -> dict[tuple[int, int], float]:
        """Seconds, by the counts of tokens in the prompt and of those that were generated."""
        flags = f"-t {self._threads} -rtr 1 -p {prompts} -n {tokens} -r 1 -o json".split()
        command = [Path(self._program).resolve(), "-m", path, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"llama-bench ended with status {done.returncode}:\n{done.stderr}")
        tests = json.loads(done.stdout)
        return {(each["n_prompt"], each["n_gen"]): each["avg_ns"] / 1e9 for each in tests}


class LlamaCpp(Peer):
    """It loads the model in every run too, so that its 5 GB are free between runs."""

    def __init__(self, files: Decoders, threads: int) -> None:
        super().__init__("llama.cpp", [*DECODER_ROWS, "tts"], "llama_cpp")
        self._files, self._threads = files, threads

    def run(self) -> dict[str, float]:
        seconds = {}
        if stages := [stage for stage in DECODER_ROWS if stage in self.stages]:
            with self._loaded(self._files.text) as feed:
                for stage in stages:
                    count, afresh = (DECODE_PASSES, False) if stage == "decode" else (1, True)
                    seconds[stage] = median(feed(DECODER_ROWS[stage], afresh) for _ in range(count))
        if "tts" in self.stages:
            with self._loaded(self._files.speech) as feed:
                seconds["tts"] = sum(feed(1, index == 0) for index in range(SPEECH_TOKENS))
        return seconds

    @contextmanager
    def _loaded(self, path: Path) -> Iterator[Callable[[int, bool], float]]:
        """Gives a function that times one pass, with the last token's logits."""
        import llama_cpp

        def feed(count: int, afresh: bool) -> float:
            if afresh:
                llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            tokens = (llama_cpp.llama_token * count)(*range(count))  # the batch only points to them
            batch = llama_cpp.llama_batch_get_one(tokens, count)
            start = time.perf_counter()
            if llama_cpp.llama_decode(context, batch) != 0:
                raise SystemExit("llama.cpp failed to decode")
            llama_cpp.llama_synchronize(context)
            return time.perf_counter() - start

        llama_cpp._logger.set_verbose(False)
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = 512
        parameters.n_threads = parameters.n_threads_batch = self._threads
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        context = llama_cpp.llama_init_from_model(model, parameters)
        feed(1, True)  # which brings the mapped weights into memory
        yield feed
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


def write_speech_decoder(source: Path, target: Path) -> None:
    """The TTS file's backbone as a plain Llama, whose head has the speech tokens' size."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if name.startswith("llama.") and name != "llama.vocab_size":
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_vocab_size(SPEECH_VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    for tensor in reader.tensors:
        if tensor.name.startswith(("blk.", "output_norm.")):
            writer.add_tensor(tensor.name, tensor.data)
        elif tensor.name == "emb_code.0.weight":
            writer.add_tensor("token_embd.weight", tensor.data.astype("float16"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Encoders(Peer):
    """They do less than we do: no resampler, no audio cache and no audio projector."""

    def __init__(self, name: str, package: str) -> None:
        super().__init__(name, list(ENCODER_INPUTS), package)
        self._loaded: dict[str, Callable[[], object]] = {}

    def load(self, stage: str) -> Callable[[], object]:
        raise NotImplementedError

    def run(self) -> dict[str, float]:
        seconds = {}
        for stage in self.stages:
            if stage not in self._loaded:
                self._loaded[stage] = self.load(stage)
            count = AUDIO_RUNS if stage == "audio" else 1
            seconds[stage] = median(timed(self._loaded[stage]) for _ in range(count))
        return seconds

    def drop(self, stage: str) -> None:
        super().drop(stage)
        del self._loaded[stage]


class PyTorch(Encoders):
    def __init__(self, threads: int) -> None:
        super().__init__("PyTorch bfloat16", "transformers")
        self._threads = threads

    def load(self, stage: str) -> Callable[[], object]:
        import torch

        torch.set_num_threads(self._threads)
        x = torch.randn(ENCODER_INPUTS[stage]).bfloat16()
        return partial(make_encoder(stage).bfloat16(), x)


class OnnxRuntime(Encoders):
    """`kind` is "float32", or "int8" for the same graph after `quantize_dynamic`."""

    def __init__(self, kind: str, cache: Path, threads: int) -> None:
        super().__init__(f"ONNX Runtime {kind}", "onnxruntime")
        self._kind, self._cache, self._threads = kind, cache, threads

    def prepare(self) -> None:
        for stage in self.stages:
            self._file(stage)

    def load(self, stage: str) -> Callable[[], object]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        session = onnxruntime.InferenceSession(self._file(stage), options, ["CPUExecutionProvider"])
        x = np.random.default_rng(0).standard_normal(ENCODER_INPUTS[stage], np.float32)
        return partial(session.run, None, {"x": x})

    def _file(self, stage: str) -> Path:
        whole = made_once(self._cache / f"{stage}-float32.onnx", partial(export_encoder, stage))
        if self._kind == "float32":
            return whole
        from onnxruntime.quantization import quantize_dynamic

        # The convolutions stay in float32, since ONNX Runtime's integer ones are slower.
        quantize = partial(quantize_dynamic, whole, op_types_to_quantize=["MatMul"])
        return made_once(self._cache / f"{stage}-int8.onnx", quantize)


def make_encoder(stage: str) -> Any:
    """`transformers`' SigLIP or Whisper encoder at MiniCPM-o's sizes, with random weights."""
    import transformers

    if stage == "vision":
        tower = transformers.SiglipVisionConfig(
            hidden_size=1152,
            intermediate_size=4304,
            num_hidden_layers=27,
            num_attention_heads=16,
            image_size=448,
            patch_size=14,
            vision_use_head=False,
        )
        return transformers.SiglipVisionModel(tower).eval().requires_grad_(False)
    ear = transformers.WhisperConfig(
        d_model=1024,
        encoder_layers=24,
        encoder_attention_heads=16,
        encoder_ffn_dim=4096,
        max_source_positions=50,
    )
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(ear)
    return encoder.eval().requires_grad_(False)


def export_encoder(stage: str, path: Path) -> None:
    import torch

    example = (torch.randn(ENCODER_INPUTS[stage]),)
    torch.onnx.export(make_encoder(stage), example, path, input_names=["x"], dynamo=False)
