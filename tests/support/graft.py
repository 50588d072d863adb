"""`python graft.py REPOSITORY OUT`: SmolLM2's trained decoder, made able to hold a duplex call.

It gets the tiny profile's audio encoder and speech networks at its own width, and its spare special
tokens are renamed to MiniCPM-o's. It understands no sound, so what it says means nothing.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from huggingface_hub import snapshot_download

from omni_cpp.convert import convert, recipe

SPARE_TOKENS = {
    "<repo_name>": "<unit>",
    "<reponame>": "</unit>",
    "<file_sep>": "<|listen|>",
    "<filename>": "<|speak|>",
    "<gh_stars>": "<|chunk_eos|>",
    "<issue_start>": "<|chunk_tts_eos|>",
    "<issue_comment>": "<|turn_eos|>",
    "<issue_closed>": "<|tts_bos|>",
    "<jupyter_start>": "<|tts_eos|>",
    "<jupyter_text>": "<|tts_pad|>",
    "<jupyter_code>": "<|audio_start|>",
    "<jupyter_output>": "<|audio_end|>",
}
TINY_WIDTH = 256
AT_THE_DECODERS_WIDTH = ("llm.", "audio_projection_layer.", "tts.projector_")


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def convert_decoder(source, scratch):
    shutil.copytree(source, scratch / "checkpoint", copy_function=shutil.copyfile)
    for path in (scratch / "checkpoint").glob("*.json"):
        text = path.read_text("utf-8")
        for spare, control in SPARE_TOKENS.items():
            text = text.replace(f'"{spare}"', f'"{control}"')
        path.write_text(text, "utf-8")
    return convert(scratch / "checkpoint", scratch / "decoder", quant="Q8_0", progress=False)


def convert_towers(config, scratch, out):
    profile = shutil.copytree(recipe.TINY_PROFILE.parent, scratch / "profiles") / "tiny"
    width, manifest = config["hidden_size"], read_json(profile / "manifest.json")
    weights = manifest["model.safetensors"]
    for name, spec in weights.items():
        if name.startswith(AT_THE_DECODERS_WIDTH):
            spec["shape"] = [width if size == TINY_WIDTH else size for size in spec["shape"]]
            if ".k_proj." in name or ".v_proj." in name:  # whose rows are heads, not the width
                spec["shape"][0] = TINY_WIDTH
    weights["tts.emb_text.weight"]["shape"][0] = config["vocab_size"]
    (profile / "manifest.json").write_text(json.dumps(manifest), "utf-8")
    own = read_json(profile / "files/config.json") | {"hidden_size": width, "init_vision": False}
    own["tts_config"] |= {"llm_dim": width, "num_text_tokens": config["vocab_size"]}
    (profile / "files/config.json").write_text(json.dumps(own), "utf-8")
    recipe.make_checkpoint(profile, scratch / "towers")
    return convert(scratch / "towers", out, quant="Q8_0", progress=False)


def graft(repository, out):
    source = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
    with TemporaryDirectory() as scratch:
        trained = convert_decoder(source, Path(scratch))
        meaningless = convert_towers(read_json(source / "config.json"), Path(scratch), out)
        # The loader refuses files from different checkpoints, so the decoder takes their mark.
        mark = gguf.GGUFReader(meaningless).fields["omni.checkpoint"].parts[-1].copy()
        gguf.GGUFReader(trained, "r+").fields["omni.checkpoint"].parts[-1][:] = mark
        shutil.move(trained, meaningless)


if __name__ == "__main__":
    graft(sys.argv[1], Path(sys.argv[2]))
