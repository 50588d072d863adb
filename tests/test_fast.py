"""What `fast` costs speech on a CPU. test_trained.py has the other networks."""

import kit
import pytest
from stages import EIGHT_BITS, flow, tts, vocoder

import omni_cpp as omni


@pytest.fixture(scope="module")
def models(tiny_folder):
    return [
        omni.Model.load(tiny_folder, device="cpu", precision=each) for each in ("fast", "exact")
    ]


@pytest.mark.parametrize("stage", [tts, flow, vocoder])
def test_no_stage_costs_more_than_eight_bits_do(models, stage):
    assert kit.relative_error(*map(stage, models)) < EIGHT_BITS
