"""Which decoder a folder, or a repository's listing, gives."""

import pytest
from decoder_choices import CHOICES, Q4, REFUSALS, SPLITS

import omni_cpp as omni
from omni_cpp._native import loading


@pytest.mark.parametrize(("names", "quant", "files"), CHOICES)
def test_the_choice(names, quant, files):
    assert loading.choose_decoder(names, quant) == files


@pytest.mark.parametrize(("names", "quant", "cause"), REFUSALS)
def test_an_open_choice_or_a_missing_split_is_refused(names, quant, cause):
    with pytest.raises(omni.ModelError, match=r"^owner/name: ") as caught:
        loading.choose_decoder(names, quant, "owner/name")
    assert cause in str(caught.value)


def test_a_listing_with_no_decoder():
    names = {"config.json", "vision/MiniCPM-o-4_5-vision-F16.gguf", "other/a-Q4_K_M.gguf"}
    assert loading.choose_decoder(names, "Q4_K_M") == loading.list_decoders(names) == []


def test_splits_are_listed_as_one_decoder():
    assert loading.list_decoders([Q4, SPLITS[1]]) == [SPLITS, [Q4]]
    assert loading.is_named_for(SPLITS[1], "f16")
    assert not loading.is_named_for(SPLITS[1], "Q8_0")
