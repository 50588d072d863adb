"""The peers that can be installed, each doing a stage's work at the real sizes."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import torch
import transformers

SPEECH_VOCABULARY = 6562
SPEECH_TOKENS = 25
# No peer for these installs. They took this long, in PyTorch, on a machine of this bfloat16 rate.
SCALED_SECONDS = {"flow": 0.640, "vocoder": 0.230}
SCALED_AT = 380e9


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = 512
        parameters.n_threads = parameters.n_threads_batch = threads
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self._context = llama_cpp.llama_init_from_model(model, parameters)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def feed(self, rows: int) -> float:
        """Seconds for one pass, with the last row's logits."""
        tokens = (llama_cpp.llama_token * rows)(*range(rows))  # the batch only points to them
        batch = llama_cpp.llama_batch_get_one(tokens, rows)
        start = time.perf_counter()
        if llama_cpp.llama_decode(self._context, batch) != 0:
            raise SystemExit("llama.cpp failed to decode")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - start

    def speak(self) -> float:
        self.clear()
        return sum(self.feed(1) for _ in range(SPEECH_TOKENS))


def write_speech_decoder(source: Path, target: Path) -> Path:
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
    return target


class PyTorch:
    """It does less than we do: no resampler, no audio cache and no audio projector."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.bfloat16)
        tower = transformers.SiglipVisionConfig(
            hidden_size=1152,
            intermediate_size=4304,
            num_hidden_layers=27,
            num_attention_heads=16,
            image_size=448,
            patch_size=14,
            vision_use_head=False,
        )
        self._tower = transformers.SiglipVisionModel(tower).eval()
        ear = transformers.WhisperConfig(
            d_model=1024,
            encoder_layers=24,
            encoder_attention_heads=16,
            encoder_ffn_dim=4096,
            max_source_positions=50,
        )
        self._ear = transformers.models.whisper.modeling_whisper.WhisperEncoder(ear).eval()
        self._frame, self._mel = torch.randn(1, 3, 448, 448), torch.randn(1, 80, 100)
        self._factors = torch.randn(1024, 1152), torch.randn(4304, 1152)

    def vision(self) -> float:
        return timed(lambda: self._tower(self._frame))

    def audio(self) -> float:
        return timed(lambda: self._ear(self._mel))

    def product_rate(self) -> float:
        x, weight = self._factors
        seconds = min(timed(lambda: torch.nn.functional.linear(x, weight)) for _ in range(5))
        return 2 * len(x) * weight.numel() / seconds
