"""Tokenizers from the files of a checkpoint."""

import json

from omni_cpp._native import text as native


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def load(folder, splitter="qwen2"):
    spellings = {index: token for token, index in read_json(folder / "vocab.json").items()}
    types = dict.fromkeys(spellings, 1)
    for index, added in read_json(folder / "tokenizer_config.json")["added_tokens_decoder"].items():
        spellings[int(index)] = added["content"]
        types[int(index)] = 3 if added["special"] else 4
    merges = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()
    ids = range(max(spellings) + 1)
    return native.Tokenizer(
        [spellings.get(index, "[PAD]") for index in ids],
        [types.get(index, 5) for index in ids],
        [merge for merge in merges if not merge.startswith("#version")],
        splitter,
    )
