"""The networks on public trained weights, against `transformers` and llama.cpp."""

import functools
import subprocess
import sys

import kit
import pytest
from probing import load_compact

import omni_cpp as omni
from omni_cpp.convert import convert

pytestmark = pytest.mark.trained
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def peers():
    for name in ("torch", "transformers", "skimage"):
        pytest.importorskip(name, reason="install the extra `trained`")
    import peers

    return peers


@pytest.fixture(scope="module", params=["tiny", pytest.param("medium", marks=pytest.mark.slow)])
def whisper(peers, request, tmp_path_factory):
    repository = {"tiny": peers.WHISPER_TINY, "medium": peers.WHISPER_MEDIUM}[request.param]
    return peers.Whisper(repository, tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def siglip(peers, tmp_path_factory):
    return peers.Siglip(peers.SIGLIP, tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def smollm(peers):
    return peers.fetch(peers.SMOLLM)


@pytest.fixture(scope="module")
def smollm_exact(smollm, load, tmp_path_factory):
    path = convert(smollm, tmp_path_factory.mktemp("smollm"), quant="F16", progress=False)
    return load(path, precision="exact")


@pytest.fixture(scope="module")
def smollm_quantized(smollm, tmp_path_factory):
    return convert(smollm, tmp_path_factory.mktemp("smollm"), quant="Q4_K_M", progress=False)


@pytest.fixture(scope="module")
def smollm_reference(peers, smollm):
    causal = peers.transformers.AutoModelForCausalLM
    return causal.from_pretrained(smollm, dtype=peers.torch.float32).requires_grad_(False)


@pytest.fixture
def compact(pytestconfig):
    device = pytestconfig.getoption("device")
    if not device.startswith("cuda"):
        pytest.skip("needs --device cuda or cuda-emulator")
    return functools.partial(load_compact, device=device)


def test_whisper_matches_transformers(peers, whisper, load):
    clips = [peers.speech()]
    assert kit.relative_error(whisper.ours(clips, "exact", load), whisper.theirs(clips)) <= 1e-4


def test_fast_whisper_is_near_bfloat16(peers, whisper, load):
    ours, theirs = whisper.errors([peers.speech()], load)
    assert ours <= peers.ENCODER_BOUND * theirs


@pytest.mark.slow
def test_a_small_cards_whisper_is_near_bfloat16(peers, whisper, compact):
    ours, theirs = whisper.errors([peers.speech()], compact)
    assert ours <= peers.ENCODER_BOUND * theirs


@pytest.mark.slow
def test_a_small_cards_siglip_is_near_bfloat16(peers, siglip, compact):
    ours, theirs = siglip.errors(peers.photographs()[:1], compact)
    assert ours <= peers.ENCODER_BOUND * theirs


@pytest.mark.slow
def test_siglip_matches_transformers(peers, siglip, load):
    pictures = peers.photographs()[:1]
    # The checkpoint is float32, and the published layout stores matrices in 16 bits.
    want = siglip.theirs(pictures, stored=peers.torch.float16)
    assert kit.relative_error(siglip.ours(pictures, "exact", load), want) <= 1e-3


@pytest.mark.slow
def test_fast_siglip_is_near_bfloat16(peers, siglip, load):
    ours, theirs = siglip.errors(peers.photographs()[:1], load)
    assert ours <= peers.ENCODER_BOUND * theirs


def test_smollm_logits_match_transformers(peers, smollm_exact, smollm_reference):
    tokens = peers.prose(smollm_exact, 128)
    want = smollm_reference(peers.torch.tensor([tokens])).logits[0].numpy()
    assert kit.relative_error(peers.our_logits(smollm_exact, tokens, 100), want) <= 2e-5


def test_smollm_greedy_text_matches_transformers(peers, smollm, smollm_exact, smollm_reference):
    messages = [
        {"role": "system", "content": "You are a patient teacher."},
        {"role": "user", "content": "Why does a year have 365 days?"},
    ]
    tokenizer = peers.transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    whole = smollm_reference.generate(**prompt, do_sample=False, max_new_tokens=32)
    want = tokenizer.decode(whole[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    greedy = omni.Sampling(temperature=0, repetition_penalty=1, length_penalty=1)
    assert smollm_exact.chat(messages, sampling=greedy, max_tokens=32).text == want


@pytest.mark.slow
@pytest.mark.parametrize("step", [128, 1], ids=["prefill", "decode"])
def test_fast_smollm_is_near_llama_cpp(peers, smollm_quantized, load, step):
    pytest.importorskip("llama_cpp")
    ours, theirs = peers.divergences(smollm_quantized, 128, step, load)
    assert ours <= peers.DECODER_BOUND * theirs


def test_the_command_answers_sensibly(smollm_quantized):
    command = [sys.executable, "-m", "omni_cpp", "chat", "-m", smollm_quantized, QUESTION]
    # With no system message this model goes on for paragraphs, in `transformers` as well.
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    options = ["--system", system, "--temperature", "0", "--max-tokens", "100"]
    result = subprocess.run(command + options, capture_output=True, text=True, check=True)
    assert "Paris" in result.stdout
    assert "limit" not in result.stderr
