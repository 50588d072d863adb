"""The vision tower, the audio encoder and the decoder against the makers' PyTorch code."""

import kit
import numpy as np
import pytest
from probing import noise, tapped
from seeds import encode_noise, encoder_outputs, write_encoders

import omni_cpp as omni
from omni_cpp._native import probe
from omni_cpp.parts import to_message

VISION_TAPS = ("patches", "layer0", "tower", "kv", "attended")
AUDIO_TAPS = ("stem", "layer0", "encoder")


@pytest.fixture
def check(profile):
    return lambda name, got: kit.assert_perception(name, got, profile)


@pytest.fixture
def golden(profile):
    return kit.golden("perception", profile)


def faint(golden, name):
    return noise("faint", 6, golden["arrays"][name]["shape"][1]) / 1024


def test_vision_on_noise(model, check):
    with tapped(model, *(f"vision.{tap}" for tap in VISION_TAPS)) as seen:
        check("vision.noise.embed", encode_noise(model, "vision.noise", 3, 25))
    for tap in VISION_TAPS:
        check(f"vision.noise.{tap}", seen[f"vision.{tap}"][0])
    check("vision.strip.embed", encode_noise(model, "vision.strip", 98, 1))


@pytest.mark.parametrize(("name", "limit"), [("small", 9), ("large", 9), ("tall", 2)])
def test_vision_on_pictures(model, check, name, limit):
    with tapped(model, *(f"vision.{tap}" for tap in VISION_TAPS)) as seen:
        rows = model.encode_image(omni.Image(kit.MEDIA / f"{name}.png"), max_slices=limit)
    assert rows.shape[1] == 64
    check(f"vision.{name}.embed", np.concatenate(rows))
    for tap in VISION_TAPS if name == "small" else ():
        check(f"vision.small.{tap}", seen[f"vision.{tap}"][0])


def test_the_encoders_of_the_accuracy_benchmark_are_the_goldens_at_seed_0(tmp_path):
    write_encoders("tiny", 0, tmp_path)
    outputs = encoder_outputs(tmp_path, "exact")
    for encoder, name in (("vision", "strip"), ("audio", "noise"), ("audio", "long")):
        kit.assert_perception(f"{encoder}.{name}.embed", outputs[encoder][name])


def test_audio_on_noise(model, check):
    with tapped(model, *(f"audio.{tap}" for tap in AUDIO_TAPS)) as seen:
        rows = probe.encode_features(model._native, 0.5 * noise("audio.noise", 80, 233).T, True)
    check("audio.noise.embed", rows)
    for tap in AUDIO_TAPS:
        check(f"audio.noise.{tap}", seen[f"audio.{tap}"][0])


@pytest.mark.parametrize(("name", "length"), [("second", 16000), ("odd", 20601), ("long", 496000)])
def test_whole_clips(model, check, name, length):
    check(f"audio.{name}.embed", model.encode_audio(kit.long_speech()[:length]))


def test_question(model, check):
    question = kit.samples("question.wav")
    check("audio.question.embed", model.encode_audio(question))
    unmasked = probe.encode_features(model._native, probe.offline_mel(question), False)
    check("audio.unmasked.embed", unmasked)


def test_a_clip_too_short_for_a_row(model, check):
    short = kit.long_speech()[8000:8800]
    assert len(model.encode_audio(short)) == 0
    with tapped(model, "audio.encoder") as seen:
        probe.encode_features(model._native, probe.offline_mel(short), True)
    check("audio.short.encoder", seen["audio.encoder"][0])


def feed_contents(model, messages, *, image_ids=False, stream_input=False):
    """The rows' keys, their values, and the last one's logits."""
    native = [
        to_message(parts, "user", chunk=False, last=False, special=True) for parts in messages
    ]
    decoder = probe.Decoder(model._native, 512)
    with tapped(model, "decoder.input") as seen:
        logits, _ = decoder.feed_contents(native, image_ids, stream_input)
    return np.array(decoder.keys()), np.concatenate(seen["decoder.input"]), logits[None]


def test_a_shorter_clip_attends_to_its_padding(model, check):
    clips = [kit.long_speech()[:20601], kit.samples("question.wav")]
    keys, rows, _ = feed_contents(model, [[omni.Audio(clip)] for clip in clips])
    check("audio.pair.embed", rows[keys < 0])


@pytest.mark.parametrize("name", ["mixed", "merged"])
def test_fusion(model, check, golden, name):
    case, speech = golden["fusion"][name], kit.long_speech()
    if name == "mixed":
        small, tall = (omni.Image(kit.MEDIA / f"{each}.png", 2) for each in ("small", "tall"))
        question = omni.Audio(kit.samples("question.wav"))
        messages = [["Look: ", small, "\n", tall, "\n", question, "\nWhat is it?"]]
    else:
        first = [omni.Audio(speech[:16000]), "<|listen|>", omni.Audio(speech[16000:40000]), "\n"]
        messages = [first, [omni.Audio(speech[:20601])]]
    keys, rows, logits = feed_contents(
        model, messages, image_ids=case["use_image_id"], stream_input=case["stream_input"]
    )
    (unknown,) = model.tokenize("<unk>", special=True)
    assert np.where(keys < 0, unknown, keys).tolist() == case["ids"]
    check(f"fusion.{name}.embed", rows)
    check(f"fusion.{name}.logits", logits)


@pytest.mark.parametrize("mode", ["duplex", "half_duplex"])
def test_streamed_audio(model, check, golden, mode):
    stream = np.concatenate([np.zeros(560, np.float32), kit.long_speech()])
    hearing = probe.AudioStream(model._native, 2 if mode == "duplex" else 0)
    rows, start = [], 0
    for index, step in enumerate(golden[mode]):
        length = step["samples"] if index else step["buffer"]
        rows.append(hearing.push(stream[start : start + length]))
        start += length
        assert (len(rows[-1]), hearing.cached_rows) == (step["rows"], step["cache"])
    check(f"{mode}.embed", np.concatenate(rows))


def first_keys(decoder, count):
    return decoder.cache()[0, 0, :, :count].transpose(1, 0, 2).reshape(count, -1)


@pytest.mark.parametrize(("name", "count"), [("llm", 300), ("llm.first", 8)])
def test_decoder(model, check, golden, name, count):
    decoder = probe.Decoder(model._native, count)
    with tapped(model, "decoder.layer0") as seen:
        _, hidden = decoder.feed(golden["llm"]["ids"][:count], count)
    check(f"{name}.hidden", hidden)
    check(f"{name}.logits", probe.logits(model._native, hidden))
    if name == "llm":
        check("llm.layer0", np.concatenate(seen["decoder.layer0"]))
        check("llm.keys0", first_keys(decoder, count))


def test_cutting_the_cache(model, check, golden):
    ids, decoder = golden["llm"]["ids"], probe.Decoder(model._native, 40)
    decoder.feed(ids[:40], 0)
    decoder.cut(5, 12)
    check("llm.window.keys0", first_keys(decoder, 28))
    check("llm.window.logits", np.array([decoder.feed([each], 0)[0] for each in ids[40:44]]))


def test_a_row_does_not_depend_on_its_pass(tiny):
    ids = kit.golden("perception")["llm"]["ids"][:70]
    _, together = probe.Decoder(tiny._native, 70).feed(ids, 70)
    decoder = probe.Decoder(tiny._native, 70)
    pieces = [ids[:1], ids[1:8], ids[8:53], *([each] for each in ids[53:])]
    apart = np.concatenate([decoder.feed(piece, len(piece))[1] for piece in pieces])
    assert np.array_equal(together, apart)


def test_epsilons(model, check, golden):
    blank, native = np.zeros((6, 588), np.float32), model._native
    tower = faint(golden, "faint.vision")
    with tapped(model, "vision.layer0", replace={"vision.patches": tower}) as seen:
        probe.encode_patches(native, blank, 2, 3)
    check("faint.vision", seen["vision.layer0"][0])
    with tapped(model, replace={"vision.tower": tower}):
        check("faint.resampler", probe.encode_patches(native, blank, 2, 3))
    with tapped(
        model, "audio.layer0", replace={"audio.stem": faint(golden, "faint.audio")}
    ) as seen:
        probe.encode_features(native, np.zeros((12, 80)), False)
    check("faint.audio", seen["audio.layer0"][0])
    with tapped(model, replace={"decoder.input": faint(golden, "faint.resampler")}):
        _, hidden = probe.Decoder(native, 6).feed([0] * 6, 6)
    check("faint.llm", probe.logits(native, hidden))
