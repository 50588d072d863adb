"""Captions many pictures at once, and prints a line of JSON for each, in their order."""

import argparse
import json

import omni_cpp as omni

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures", nargs="+")
parser.add_argument("-m", "--model", default="openbmb/MiniCPM-o-4_5-gguf")
options = parser.parse_args()


def prompt_for(path):
    """As a function, the prompt is made in the engine's threads, and a bad file spoils no other."""
    return lambda: [omni.Image(path), "Caption this picture in one sentence."]


engine = omni.Engine(omni.Model.load(options.model, audio=False, speech=False))
replies = engine.map(map(prompt_for, options.pictures), max_tokens=60, return_exceptions=True)
for path, reply in zip(options.pictures, replies, strict=True):
    result = {"caption": reply.text} if isinstance(reply, omni.Reply) else {"error": str(reply)}
    print(json.dumps({"picture": path} | result))
