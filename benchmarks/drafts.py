"""Prints how many of the decoder's passes drafts save, on trained weights and freely drawn tokens.

Each reply is made with drafts and without, and the run fails if the two differ.
"""

from __future__ import annotations

import argparse
import sys
from functools import reduce
from operator import add

import omni_cpp as omni

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = "You are a helpful assistant."

ARTICLE = """\
The town council of Eastbrook voted on Tuesday to close the Mill Street bridge for eight months, \
starting on the first of March. Engineers found cracks in two of its five stone arches last \
autumn, and the repairs are expected to cost 2.4 million pounds. About nine thousand vehicles \
cross the bridge every day. They will be sent along the northern ring road, which adds twelve \
minutes to a typical journey. A temporary footbridge will open next to the old flour mill, and \
buses on routes 4 and 11 will be free while the work lasts. Shop owners on Mill Street fear that \
they will lose a third of their customers, and have asked the council to lower their rent."""

LETTER = """\
Dear Ms Okafor, thank you for you're letter of 12 June. I am sorry to here that the washing \
machine we delivered to your house stoped working after only three days. Our engineer will visit \
you on Friday morning between nine and eleven. If he cant repair the machine, we will replace it \
free of charge and take the old one away. Please keep the receipt, because he will need to see it. \
Yours sincerely, Daniel Reyes"""

PROGRAM = """\
def summarize(orders):
    t = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        t += price
        if largest is None or price > largest:
            largest = price
    return {"total": t, "largest": largest}"""

PROMPTS = {
    "Edit": [
        f"Correct the spelling in this letter, and change nothing else.\n\n{LETTER}",
        f"Rename the variable t to total in this function.\n\n```python\n{PROGRAM}\n```",
    ],
    "Summary": [
        f"Summarize this article in three sentences.\n\n{ARTICLE}",
        f"Summarize this letter.\n\n{LETTER}",
    ],
    "Question about a text": [
        f"{ARTICLE}\n\nWhy will the bridge close, and how will people get across?",
        f"```python\n{PROGRAM}\n```\n\nExplain what this function does.",
    ],
    "Free talk": [
        "I have a free weekend and it is going to rain. What could I do?",
        "Tell me a short story about a lighthouse keeper.",
    ],
}


def compare(model: omni.Model, prompt: str, seed: int, max_tokens: int) -> list[omni.Stats]:
    """Of the reply with drafts, and of the one without."""
    drafted, plain = (
        model.chat(
            prompt,
            system=SYSTEM,
            seed=seed,
            max_tokens=max_tokens,
            sampling=omni.Sampling(speculate=speculate),
        )
        for speculate in (True, False)
    )
    if drafted.tokens != plain.tokens:
        sys.exit(f"with seed {seed}, drafts changed the reply to {prompt[:40]!r}")
    return [drafted.stats, plain.stats]


def row(kind: str, drafted: omni.Stats, plain: omni.Stats) -> str:
    saved = 1 - drafted.decoder_passes / plain.decoder_passes
    accepted = drafted.accepted_tokens / max(1, drafted.drafted_tokens)
    speed = plain.stages["decode"] / drafted.stages["decode"]
    return (
        f"| {kind} | {plain.decoder_passes} | {drafted.decoder_passes} | {saved:.0%} "
        f"| {drafted.drafted_tokens} | {accepted:.0%} | {speed:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3, help="replies to each prompt")
    parser.add_argument("--max-tokens", type=int, default=150)
    arguments = parser.parse_args()
    model = omni.Model.load(arguments.model, device=arguments.device)
    print(f"{arguments.model} on {model.device}\n")
    print("| Prompt | Passes without | With | Saved | Tokens drafted | Accepted | Decoding speed |")
    print("| --- " * 7 + "|")
    for kind, prompts in PROMPTS.items():
        pairs = [
            compare(model, prompt, seed, arguments.max_tokens)
            for prompt in prompts
            for seed in range(arguments.seeds)
        ]
        print(row(kind, *(reduce(add, side) for side in zip(*pairs, strict=True))), flush=True)


if __name__ == "__main__":
    main()
