"""What `fast` costs on a CPU. test_trained.py has the networks that have trained weights."""

import kit
import numpy as np
import pytest
import seeds
from probing import tapped
from stages import EIGHT_BITS, audio, decoder, flow, tts, vision, vocoder

import omni_cpp as omni


@pytest.fixture(scope="module")
def models(tiny_folder):
    return [
        omni.Model.load(tiny_folder, device="cpu", precision=each) for each in ("fast", "exact")
    ]


@pytest.mark.parametrize("seed", [10, 13, 18])  # vision's worst three of the first 24
def test_the_encoders_keep_their_bound_on_other_checkpoints(tmp_path, seed):
    seeds.write_encoders("tiny", seed, tmp_path)
    got, want = (seeds.encoder_outputs(tmp_path, each) for each in ("fast", "exact"))
    for encoder, (error, name) in seeds.worst_errors(got, want).items():
        assert 0 < error < seeds.ENCODER_ERROR, (encoder, name)


@pytest.mark.parametrize("stage", [tts, flow, vocoder])
def test_no_stage_costs_more_than_eight_bits_do(models, stage):
    assert kit.relative_error(*map(stage, models)) < EIGHT_BITS


def test_the_vocoders_pitch_source_and_last_layers_stay_in_float32(models):
    fast, exact = models
    taps = ("vocoder.f0", "vocoder.source", "vocoder.upsampled")
    with tapped(exact, *taps) as want:
        wave = vocoder(exact)
    # The last layers get the input that they have in `exact`.
    with tapped(fast, *taps, replace={taps[2]: want[taps[2]][0]}) as got:
        assert np.array_equal(vocoder(fast), wave)
    assert [np.array_equal(got[tap], want[tap]) for tap in taps] == [True, True, False]


@pytest.mark.parametrize(("others", "speech"), [("fast", "exact"), ("exact", "fast")])
def test_speech_has_a_precision_of_its_own(models, tiny_folder, others, speech):
    whole = dict(zip(("fast", "exact"), models, strict=True))
    mixed = omni.Model.load(tiny_folder, device="cpu", precision=others, speech_precision=speech)
    for stage in (vision, tts, audio, flow, decoder, vocoder):
        precision = speech if stage in (tts, flow, vocoder) else others
        assert np.array_equal(stage(mixed), stage(whole[precision])), stage.__name__


def test_an_unknown_speech_precision_is_refused():
    with pytest.raises(omni.Error, match="speech_precision cannot be 'rough'; choose from fast"):
        omni.Model.load("/no/model", speech_precision="rough")
