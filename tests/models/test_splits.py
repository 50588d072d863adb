"""A decoder in several GGUF files."""

import numpy as np
import pytest
from gguf_edits import DECODER, Contents, only, refusal, result
from probing import linked_copy


@pytest.fixture(scope="module")
def decoder(tiny_folder):
    return Contents(tiny_folder / DECODER)


@pytest.fixture
def split(decoder, tiny_folder, tmp_path):
    """Gives the files of a split decoder, in a folder that has the model's other parts."""

    def write(name="model", most=12, **options):
        folder = linked_copy(tiny_folder, tmp_path / name)
        decoder.write(folder / DECODER, split_max_tensors=most, **options)
        return sorted(folder.glob("*.gguf"))

    return write


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}, {"alignment": 4096}])
def test_any_of_its_files_gives_the_whole_decoder(split, load, tiny, options):
    files = split(**options)
    assert len(files) == 3 + options.get("small_first_shard", 0)
    for source in files:
        assert np.array_equal(result(load(source, **only(DECODER)), DECODER), result(tiny, DECODER))


def test_a_folder_gives_the_whole_model(split, load, tiny):
    model = load(split()[0].parent, precision="exact")
    assert model.chat("Hi", seed=0, max_tokens=8).text == tiny.chat("Hi", seed=0, max_tokens=8).text
    assert np.array_equal(model.vocode([1, 2, 3]), tiny.vocode([1, 2, 3]))


def test_a_session_of_the_unsplit_decoder_resumes(split, load, tiny, tmp_path):
    with tiny.session(seed=0) as session:
        session.prefill("Hello")
        session.save(tmp_path / "saved")
        want = list(session.generate(max_tokens=5))
    model = load(split(small_first_shard=True)[1], precision="exact")
    with model.resume(tmp_path / "saved") as resumed:
        assert list(resumed.generate(max_tokens=5)) == want


@pytest.mark.parametrize("missing", range(3))
def test_a_missing_split_is_named(split, load, missing):
    files = split()
    files[missing].unlink()
    for source in (files[missing - 1], files[0].parent):
        assert f"{files[missing].name} is missing" in refusal(load, source)


def test_a_cut_split_is_named(split, load):
    files = split()
    files[1].write_bytes(files[1].read_bytes()[:-100])
    assert refusal(load, files[0]).startswith(f"{files[1]}: the file is cut off")


@pytest.mark.parametrize(
    ("options", "index", "cause"),
    [
        ({}, 2, "it is really split 3 of 3"),
        ({"most": 9}, 1, "it is really split 2 of 4"),
        ({"most": 13}, 1, "both hold"),
        ({"tensors": {"output.weight": None}}, 1, "count the tensors differently"),
        ({"most": 0}, 0, "is a whole file"),
    ],
)
def test_a_foreign_split_is_named(split, load, options, index, cause):
    files = split()
    split("other", **options)[index].replace(files[1])
    for source in files:
        message = refusal(load, source)
        assert cause in message and str(files[1]) in message


def test_splits_that_leave_a_tensor_out(split, load):
    """Without the count, a decoder that lost its head would pass for one with a tied head."""
    files = split()
    split("other", most=13)[2].replace(files[2])
    assert "hold 34 of 36 tensors" in refusal(load, files[0])


def test_a_renamed_split(split, load):
    first = split()[0]
    assert "one of 3 splits" in refusal(load, first.rename(first.with_name("mine.gguf")))
