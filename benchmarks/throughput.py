"""Compares `Engine.map` with asking one prompt at a time. docs/engine.md has the results.

Both rates count the tokens written, over the whole time, so reading the prompts is part of it.
Every reply has the same length, and no prompt is cached.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterable

import numpy as np

import omni_cpp as omni

WORDS = "the cat sat on a mat while it was too hot to go out and see who had come by".split()  # noqa: SIM905


def prompt_of(model: omni.Model, tokens: int, random: np.random.Generator) -> str:
    words = " ".join(random.choice(WORDS, tokens))
    return model.detokenize(model.tokenize(words)[:tokens].tolist())


def timed(replies: Iterable[omni.Reply]) -> tuple[list[omni.Reply], float]:
    """The replies, and their tokens a second."""
    start = time.perf_counter()
    made = list(replies)
    return made, sum(reply.usage.output_tokens for reply in made) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="synthetic:full")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--shortest", type=int, default=4, help="tokens, before the template")
    parser.add_argument("--longest", type=int, default=96)
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--precision", default="fast", choices=["fast", "exact"])
    options = parser.parse_args()

    placing = {name: getattr(options, name) for name in ("device", "threads", "precision")}
    model = omni.Model.load(options.model, vision=False, audio=False, speech=False, **placing)
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(options.shortest, options.longest, options.prompts))
    prompts = [prompt_of(model, round(length), random) for length in lengths]
    sampling = omni.Sampling(min_tokens=options.tokens)
    asked = {"seed": 0, "max_tokens": options.tokens, "sampling": sampling}

    model.chat("Hello", max_tokens=2)  # which brings the weights into memory
    with omni.Engine(model) as engine:
        together, map_rate = timed(engine.map(prompts, **asked))
    alone, solo_rate = timed(model.chat(prompt, **asked) for prompt in prompts)
    result = {
        "device": model.device,
        "prompt_tokens": [reply.usage.input_tokens for reply in alone],
        "reply_tokens": options.tokens,
        "tokens_per_second": {"one_at_a_time": round(solo_rate, 2), "map": round(map_rate, 2)},
        "ratio": round(map_rate / solo_rate, 2),
        "equal_replies": sum(a.tokens == b.tokens for a, b in zip(alone, together, strict=True)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
