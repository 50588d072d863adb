"""Resizing, slicing, patches and stacks."""

import zlib

import kit
import numpy as np
import PIL.Image
import pytest

from omni_cpp._native import media, probe
from omni_cpp.convert import recipe
from omni_cpp.errors import Error, MediaError

GOLDEN = kit.golden("perception")


def picture(name):
    if name.startswith("noise"):
        width, height = map(int, name.split()[1].split("x"))
        values = recipe.uniform("image.noise", height * width * 3)
        return (256 * values).astype(np.uint8).reshape(height, width, 3)
    with PIL.Image.open(kit.MEDIA / name) as file:
        return np.asarray(file.convert("RGB"))


def noise(width, height):
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)


def size_of(pixels):
    return [pixels.shape[1], pixels.shape[0]]


def test_slicing_goldens():
    for case in GOLDEN["slicing"]:
        plan = media.plan_slices(case["size"], case["max_slice_nums"])
        got = [list(plan.overview), [plan.columns, plan.rows], list(plan.slice)]
        assert got == [case["overview"], case["grid"] or [0, 0], case["slice"] or [0, 0]], case


@pytest.mark.parametrize("name", sorted({case["image"] for case in GOLDEN["pixels"]}))
def test_pixel_goldens(name):
    cases = [case for case in GOLDEN["pixels"] if case["image"] == name]
    pixels = picture(name)
    views = media.cut_views(pixels, media.plan_slices(size_of(pixels), cases[0]["max_slice_nums"]))
    assert [(size_of(view), zlib.crc32(view)) for view in views] == [
        (case["size"], case["crc32"]) for case in cases
    ]


def test_bucket_goldens():
    for count, lowered in GOLDEN["buckets"].items():
        count = int(count)
        want = [70 * index // count - (index in lowered) for index in range(count)]
        assert [probe.position_bucket(index, count, 70) for index in range(count)] == want


def test_stacking_goldens():
    for case in GOLDEN["stacking"]:
        stack = media.stack_pictures([picture(name) for name in case["images"]])
        assert (size_of(stack), zlib.crc32(stack)) == (case["size"], case["crc32"]), case


def test_resize_equals_pillow():
    sides = [1, 2, 3, 14, 31, 32, 33, 64, 97, 500]
    for width, height, new_width, new_height in np.random.default_rng(0).choice(sides, (200, 4)):
        pixels = noise(width, height)
        # One pass at a time, since newer versions of Pillow may swap them.
        want = PIL.Image.fromarray(pixels).resize((new_width, height), PIL.Image.BICUBIC)
        want = want.resize((new_width, new_height), PIL.Image.BICUBIC)
        assert np.array_equal(media.resize(pixels, (new_width, new_height)), want)


def test_patches_are_row_major_and_channel_first():
    pixels = noise(3 * 14, 2 * 14)
    want = (pixels / 255 - 0.5) / 0.5
    want = want.reshape(2, 14, 3, 14, 3).transpose(0, 2, 4, 1, 3).reshape(6, -1)
    np.testing.assert_allclose(probe.flatten_patches(pixels, 14), want, atol=2e-7)


@pytest.mark.parametrize("size", [(1, 1), (4000, 50), (1, 5000), (5000, 1), (250_000, 1)])
def test_extreme_shapes_keep_their_colour(size):
    pixels = np.full((size[1], size[0], 3), (10, 128, 250), np.uint8)
    for view in media.cut_views(pixels, media.plan_slices(size, 9)):
        assert view.shape[0] % 14 == view.shape[1] % 14 == 0
        assert (view == (10, 128, 250)).all()


@pytest.mark.parametrize(
    ("size", "cause"),
    [((0, 5), "empty"), ((5, -1), "empty"), ((1, 10**6), "thin"), ((2**31 - 1,) * 2, "limit")],
)
def test_unusable_sizes_are_refused(size, cause):
    with pytest.raises(MediaError, match=cause):
        media.plan_slices(size, 9)
    if cause != "thin":
        with pytest.raises(MediaError, match=cause):
            media.resize(noise(2, 2), size)


def test_bad_arguments_are_refused():
    with pytest.raises(Error, match="max_slices"):
        media.plan_slices((100, 100), 0)
    with pytest.raises(Error, match="at least one"):
        media.stack_pictures([])
