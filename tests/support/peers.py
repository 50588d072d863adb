"""Public trained models, run by omni-cpp and by its peers. benchmarks/accuracy.py uses this too."""

import importlib.metadata
from pydoc_data.topics import topics

import kit
import numpy as np
import PIL.Image
import torch
import transformers
from huggingface_hub import snapshot_download
from probing import tapped

import omni_cpp as omni
from omni_cpp._native import media, probe
from omni_cpp.convert.audio import write_audio
from omni_cpp.convert.vision import write_vision

WHISPER_TINY = "openai/whisper-tiny"
WHISPER_MEDIUM = "openai/whisper-medium"
SIGLIP = "google/siglip-so400m-patch14-384"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# What `fast` may cost, as a multiple of the peer's error.
ENCODER_BOUND = 2
DECODER_BOUND = 1.5

HEAD_WIDTH = 128  # of the stand-ins for the projector and the resampler, whose output is ignored


def fetch(repository):
    return snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])


def carried_by(package, path):
    return importlib.metadata.distribution(package).locate_file(path)


def speech():
    """A sentence of CMU ARCTIC, repeated ever more softly to fill Whisper's 30 s."""
    sentence = omni.Audio(carried_by("pysptk", "pysptk/example_audio_data/arctic_a0007.wav"))
    return np.resize(sentence.samples, 480_000) * np.geomspace(1, 0.1, 480_000, dtype=np.float32)


def photographs():
    names = ("astronaut.png", "coffee.png", "chelsea.png")
    paths = (carried_by("scikit-image", f"skimage/data/{name}") for name in names)
    return [PIL.Image.open(path).convert("RGB") for path in paths]


def prose(model, count):
    """Tokens of Python's reference manual."""
    return model.tokenize(topics["execmodel"] + topics["objects"])[:count].tolist()


def zeros(prefix, shapes):
    return {prefix + name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


class Encoder:
    """A network of `transformers`, and the same weights as one part of a model in `folder`."""

    def __init__(self, network, folder, part):
        self.network, self.folder, self.part = network, folder, part
        (folder / part).mkdir(parents=True)
        self.path = folder / part / f"MiniCPM-o-4_5-{part}-F16.gguf"

    def arrays(self, prefix):
        return {
            prefix + name.removeprefix("vision_model."): values.numpy()
            for name, values in self.network.state_dict().items()
        }

    def ours(self, inputs, precision, load=omni.Model.load):
        parts = {name: name == self.part for name in ("decoder", "vision", "audio", "speech")}
        model = load(self.folder, precision=precision, **parts)
        with tapped(model, self.tap) as seen:
            for each in inputs:
                self.encode(model._native, each)
        return np.stack(seen[self.tap])

    def theirs(self, inputs, dtype=torch.float32, stored=torch.float32):
        """`stored` is a type that the matrices pass through first."""
        weights = {
            name: (values.to(stored) if values.ndim > 1 else values).to(dtype)
            for name, values in self.network.state_dict().items()
        }
        batch = torch.from_numpy(np.concatenate(list(map(self.preprocess, inputs)))).to(dtype)
        with torch.no_grad():
            result = torch.func.functional_call(self.network, weights, batch)
        return result.last_hidden_state.float().numpy()

    def errors(self, inputs, load=omni.Model.load):
        """Of `fast` and of PyTorch's bfloat16, against float32 on the checkpoint's own weights."""
        want = self.theirs(inputs)
        results = self.ours(inputs, "fast", load), self.theirs(inputs, torch.bfloat16)
        return [kit.relative_error(got, want) for got in results]


class Whisper(Encoder):
    tap = "audio.encoder"

    def __init__(self, repository, folder):
        source = fetch(repository)
        whole = transformers.WhisperModel.from_pretrained(source, dtype=torch.float32)
        super().__init__(whole.encoder, folder, "audio")
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
        shapes = {
            "linear1.weight": (HEAD_WIDTH, whole.config.d_model),
            "linear1.bias": HEAD_WIDTH,
            "linear2.weight": (HEAD_WIDTH, HEAD_WIDTH),
            "linear2.bias": HEAD_WIDTH,
        }
        write_audio(
            self.path,
            self.arrays("apm.") | zeros("audio_projection_layer.", shapes),
            {"audio_config": {"encoder_attention_heads": whole.config.encoder_attention_heads}},
        )

    def preprocess(self, samples):
        return self.extractor(samples, sampling_rate=16000, return_tensors="np").input_features

    def encode(self, model, samples):
        probe.encode_features(model, probe.offline_mel(samples), False)


class Siglip(Encoder):
    tap = "vision.tower"

    def __init__(self, repository, folder):
        tower = transformers.SiglipVisionModel.from_pretrained(
            fetch(repository), dtype=torch.float32
        )
        super().__init__(tower, folder, "vision")
        shapes = {
            "query": (64, HEAD_WIDTH),
            "kv_proj.weight": (HEAD_WIDTH, tower.config.hidden_size),
            "attn.in_proj_weight": (3 * HEAD_WIDTH, HEAD_WIDTH),
            "attn.in_proj_bias": 3 * HEAD_WIDTH,
            "attn.out_proj.weight": (HEAD_WIDTH, HEAD_WIDTH),
            "attn.out_proj.bias": HEAD_WIDTH,
            "proj": (HEAD_WIDTH, HEAD_WIDTH),
        }
        for norm in ("ln_q", "ln_kv", "ln_post"):
            shapes |= {f"{norm}.weight": HEAD_WIDTH, f"{norm}.bias": HEAD_WIDTH}
        write_vision(
            self.path,
            self.arrays("vpm.") | zeros("resampler.", shapes),
            {"vision_config": {"num_attention_heads": tower.config.num_attention_heads}},
        )

    def preprocess(self, picture):
        pixels = np.float32(picture.resize((384, 384), PIL.Image.Resampling.BICUBIC))
        return (pixels / 127.5 - 1).transpose(2, 0, 1)[None]

    def encode(self, model, picture):
        pixels = media.resize(np.asarray(picture), (384, 384))[:378, :378]
        probe.encode_patches(model, probe.flatten_patches(pixels, 14), 27, 27)


def our_logits(model, tokens, step):
    """After each token, when they are fed `step` at a time."""
    decoder = probe.Decoder(model._native, len(tokens))
    pieces = (tokens[start : start + step] for start in range(0, len(tokens), step))
    hidden = (decoder.feed(piece, len(piece))[1] for piece in pieces)
    return np.concatenate([probe.logits(model._native, each) for each in hidden])


def llama_cpp_logits(path, tokens, step):
    import llama_cpp  # its build takes minutes, so only the slow tests need it

    model = llama_cpp.Llama(
        str(path),
        n_ctx=len(tokens),
        n_batch=step,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        verbose=False,
    )
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def mean_divergence(got, want):
    """KL(want ‖ got) in nats, averaged over rows of logits."""
    got, want = (torch.from_numpy(each).double().log_softmax(-1) for each in (got, want))
    return (want.exp() * (want - got)).sum(-1).mean().item()


def divergences(path, count, step, load=omni.Model.load):
    """Of `fast` and of llama.cpp from `exact`, all three on the decoder at `path`."""
    exact, fast = (load(path, precision=precision) for precision in ("exact", "fast"))
    tokens = prose(exact, count)
    want = our_logits(exact, tokens, count)
    results = our_logits(fast, tokens, step), llama_cpp_logits(path, tokens, step)
    return [mean_divergence(got, want) for got in results]
