"""Byte-level BPE, its splitters, NFC and streamed UTF-8."""

import codecs
import random
import time
import unicodedata
from pathlib import Path

import kit
import pytest
from vocabularies import load, read_json

from omni_cpp import convert
from omni_cpp._native import probe
from omni_cpp._native import text as native
from omni_cpp.errors import ModelError

TINY = Path(convert.__file__).parent / "profiles/tokenizer-tiny"
FRAGMENTS = [
    *" \t\n\r\x0b\x1c\x85\xa0\u2028\u3000'sStTdDmM\u017f019\u00b2\u0663\u2167.,!<>|\x00\x04\x7f",
    *"\u00e9e\u0301\u0323\u0338\u212b\u4f60\u597d\u1112\u1161\u11ab\u0928\u094d\U0001f600\U000e0041",
    *["  ", "\r\n", "'re", "'VE", "'ll", " the", "ing", "Hello", "<|im_start|>", "<|im_end|>"],
]


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(24))) for _ in range(count)]


def small(**changes):
    parts = {
        "tokens": ["a", "b", "\u0120", "aa", "ab", "<s>", "<s>>", "bb", "[PAD]"],
        "types": [1, 1, 1, 1, 1, 3, 4, 3, 5],
        "merges": ["a a", "a b", "b b"],
        "splitter": "qwen2",
    }
    return native.Tokenizer(**parts | changes)


def assert_cases(tokenizer, cases):
    for case in cases["encode"]:
        assert tokenizer.encode(case["text"], special=True) == case["ids"], case["text"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]
        assert tokenizer.decode(case["ids"], skip_special=True) == case["decoded_without_special"]
        plain = tokenizer.encode(case["text"])
        assert not any(map(tokenizer.is_added, plain))
        assert tokenizer.decode(plain) == unicodedata.normalize("NFC", case["text"])
    for case in cases["decode"]:
        assert tokenizer.decode(case["ids"]) == case["decoded"]


def test_tiny_goldens():
    assert_cases(load(TINY), kit.golden("tokenizer-cases"))


def test_official_goldens():
    tokenizer = load(kit.whole_kit() / "profiles/tokenizer-official")
    assert (len(tokenizer), tokenizer.find("<unk>")) == (151_748, 128_244)
    assert_cases(tokenizer, read_json(kit.whole_kit() / "golden/official-tokenizer.json"))


@pytest.mark.trained
def test_smollm_equals_tokenizers():
    tokenizers = pytest.importorskip("tokenizers")
    from huggingface_hub import hf_hub_download

    for name in ["vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json"]:
        path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
    ours, theirs = load(path.parent, "smollm"), tokenizers.Tokenizer.from_file(str(path))
    for text in random_texts(5000):
        ids = theirs.encode(text).ids
        assert ours.encode(text, special=True) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.trained
def test_qwen2_equals_tokenizers():
    tokenizers = pytest.importorskip("tokenizers")
    theirs = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
    for text in random_texts(5000):
        normal = theirs.normalizer.normalize_str(text)
        want = [normal[a:b] for _, (a, b) in theirs.pre_tokenizer.pre_tokenize_str(normal)]
        assert native.split_text(text, "qwen2") == want


@pytest.mark.parametrize(
    ("splitter", "pieces"),
    [
        ("qwen2", ["I", "'LL", "go", " ", " ", "1", "2", " ?!\n", " \n", " ", "\tx", ".y", "  "]),
        ("smollm", ["I", "'", "LLgo", "  ", "1", "2", " ?!", "\n \n ", "\t", "x", ".", "y", "  "]),
    ],
)
def test_splitters(splitter, pieces):
    assert native.split_text("".join(pieces), splitter) == pieces


def test_nfc_equals_unicodedata():
    # Assigned characters never change their normal form, so those of Unicode 3.2 suit any Python.
    old = unicodedata.ucd_3_2_0
    chars = [char for char in map(chr, range(0x30000)) if old.category(char) not in ("Cn", "Cs")]
    for form in ["NFC", "NFD"]:
        assert probe.to_nfc(unicodedata.normalize(form, " ".join(chars))) == (
            unicodedata.normalize("NFC", " ".join(chars))
        )
    marks = [char for char in chars if unicodedata.combining(char)]
    bases = [char for char in chars if old.decomposition(char)[:1] not in ("", "<")]
    pools = [marks, marks[:40], bases, "aeoAU\u1100\u1161\u11a7\u11a8\uac00\uac01\u0b47\u0b3e"]
    rng = random.Random(0)
    text = "".join(rng.choice(rng.choice(pools)) for _ in range(100_000))
    assert probe.to_nfc(text) == unicodedata.normalize("NFC", text)


def test_added_tokens():
    tokenizer = small()
    assert tokenizer.encode("a<s>><s> ab", special=True) == [0, 6, 5, 2, 4]
    assert tokenizer.encode("bb") == [1, 1]  # a merge never builds an added token
    assert tokenizer.decode([5, 6, 8, -1, 9, 2], skip_special=True) == "<s>> "
    assert [tokenizer.find(text) for text in ["<s>", " ", "<s>a", "[PAD]"]] == [5, 2, None, None]


def test_merges_go_by_rank_then_leftmost():
    assert small().encode("aab aaab") == [3, 1, 2, 3, 4]
    assert small(merges=["a b", "a a"]).encode("aab") == [0, 4]


def test_a_byte_without_a_token_vanishes():
    assert small().encode("axb") == [4]
    assert small().encode(b"a\xff\xe4b") == [0, 1]


@pytest.mark.parametrize("splitter", ["qwen2", "smollm"])
@pytest.mark.parametrize("unit", ["a", " ", " \n", "<", "\u0301\u0323", "'"])
def test_long_runs_are_not_quadratic(splitter, unit):
    start = time.process_time()
    small(splitter=splitter).encode(unit * 300_000, special=True)
    assert time.process_time() - start < 5  # a quadratic pass would take minutes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"splitter": "llama-bpe"}, "llama-bpe"),
        ({"types": [1]}, "9 tokens and 1 token types"),
        ({"tokens": [], "types": []}, "0 tokens"),
        ({"types": [1] * 8 + [9]}, "type 9"),
        ({"tokens": [""], "types": [3]}, "empty"),
        ({"tokens": ["a b"], "types": [1]}, "alphabet"),
        ({"tokens": [b"\xff"], "types": [3]}, "UTF-8"),
        *[({"merges": [merge]}, "two tokens") for merge in ["", "ab", "a ", " a", "a a a"]],
        *[({"merges": [merge]}, "missing") for merge in ["b a", "a c"]],
    ],
)
def test_malformed_vocabularies(changes, cause):
    with pytest.raises(ModelError, match=cause):
        small(**changes)


def test_streamed_utf8_equals_python():
    rng = random.Random(0)
    edges = b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe4\xed\xf0\xf4\xf5"
    stream = probe.Utf8Stream()
    for _ in range(5000):
        data = bytes(rng.choices(edges, k=rng.randrange(8)))
        cut = rng.randint(0, len(data))
        want = codecs.decode(data, "utf-8", "replace")
        assert stream.push(data[:cut]) + stream.push(data[cut:]) + stream.finish() == want
        assert probe.is_valid_utf8(data) == ("\ufffd" not in want)
        assert probe.count_code_points(want) == len(want)


def test_an_unfinished_character_is_held_back():
    stream = probe.Utf8Stream()
    assert [stream.push(part) for part in [b"a\xe4", b"\xbd", b"\xa0"]] == ["a", "", "\u4f60"]
