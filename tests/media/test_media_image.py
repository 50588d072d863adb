"""Picture files and arrays as people have them."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms

from omni_cpp.errors import MediaError
from omni_cpp.media import Image, limits

CLEAN = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
GREY = CLEAN[:, :, 0]
GREY_RGB = np.dstack([GREY] * 3)

# How each EXIF orientation stores an upright picture.
STORED = {
    1: CLEAN,
    2: CLEAN[:, ::-1],
    3: CLEAN[::-1, ::-1],
    4: CLEAN[::-1],
    5: CLEAN.swapaxes(0, 1),
    6: np.rot90(CLEAN),
    7: CLEAN[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(CLEAN, -1),
}


def encode(image, form="PNG", **options):
    if isinstance(image, np.ndarray):
        image = PIL.Image.fromarray(image)
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def assert_pixels(x, want, within=0):
    pixels = Image(x).pixels
    assert (pixels.dtype, pixels.shape, pixels.flags.c_contiguous) == (np.uint8, want.shape, True)
    assert np.abs(pixels - np.int32(want)).max() <= within


def png_that_claims(width, height):
    data = encode(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientations(form, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    data = encode(STORED[orientation], form, exif=exif, **options.get(form, {}))
    within = 5 if form == "JPEG" else 0
    assert_pixels(data, CLEAN, within)
    assert_pixels(PIL.Image.open(io.BytesIO(data)), CLEAN, within)


def test_transparency_goes_on_white():
    alpha = CLEAN[:, :, 1:2]
    for colour in [CLEAN, GREY[:, :, None]]:
        want = np.rint(colour * (alpha / 255) + 255 - alpha) * np.ones(3)
        assert_pixels(np.dstack([colour, alpha]), want)
        assert_pixels(encode(np.dstack([colour, alpha])), want)


@pytest.mark.parametrize("form", ["PNG", "GIF"])
def test_palettes(form):
    image = PIL.Image.fromarray(np.uint8([[0, 1, 2]]))
    image.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 50])
    assert_pixels(encode(image, form), np.uint8([[[200, 0, 0], [0, 100, 0], [0, 0, 50]]]))
    want = np.uint8([[[200, 0, 0], [255, 255, 255], [0, 0, 50]]])
    assert_pixels(encode(image, form, transparency=1), want)


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_grey_of_each_depth(form):
    assert_pixels(encode(GREY, form), GREY_RGB)
    assert_pixels(encode(GREY.astype(np.uint16) * 257, form), GREY_RGB)
    assert_pixels(encode(GREY > 127, form), (GREY_RGB > 127) * 255)


def test_a_transparent_level_of_sixteen_bit_grey():
    data = encode(np.uint16([[1000, 1001, 20_000]]), transparency=1000)
    assert_pixels(data, np.uint8([[[255] * 3, [3] * 3, [78] * 3]]))


def writing(*inks):
    """Bars of these greys on a transparent ground, whose hidden colour is the first bar's."""
    pixels = np.full((8 * len(inks) + 4, 40, 4), (*[inks[0]] * 3, 0), np.uint8)
    for row, ink in enumerate(inks):
        pixels[8 * row + 4 : 8 * row + 8, 4:36] = (ink, ink, ink, 255)
    return pixels


@pytest.mark.parametrize(
    ("inks", "ground"), [([255], 0), ([204], 0), ([255, 120], 0), ([0], 255), ([255, 0], 128)]
)
def test_writing_stands_out_from_a_transparent_ground(inks, ground):
    pixels = writing(*inks)
    want = np.where(pixels[:, :, 3:], pixels[:, :, :3], ground)
    palette = PIL.Image.fromarray(pixels).quantize()
    for x in [pixels, encode(pixels), encode(pixels[:, :, 2:]), encode(palette)]:
        assert_pixels(x, want, within=3)


def test_a_white_shape_with_a_dark_outline_stays_on_white():
    pixels = writing(0)
    pixels[5:7, 5:35, :3] = 255
    assert Image(pixels).pixels[0, 0, 0] == 255


def deep_colour(values, codec):
    """Pillow cannot write 16-bit colour."""
    import av

    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, _ = values.shape
    encoder.pix_fmt = {"png": "rgb48be", "tiff": "rgb48le"}[codec]
    frame = av.VideoFrame.from_ndarray(values, "rgb48le")
    return b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None)))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_sensors_bits_in_sixteen(bits):
    colour = CLEAN.astype(np.uint16) << (bits - 8)
    for form in ["PNG", "TIFF"]:
        assert_pixels(encode(colour[:, :, 0].copy(), form), GREY_RGB)
        assert_pixels(deep_colour(colour, form.lower()), CLEAN)
    assert_pixels(colour, CLEAN)


def test_a_dark_picture_widened_to_sixteen_bits_stays_dark():
    assert_pixels(encode(np.uint16(GREY // 8) * 257), GREY_RGB // 8)


@pytest.mark.parametrize("kind", [np.int32, np.float32])
def test_measurements_span_the_range(kind):
    assert_pixels(
        encode(kind([[-1000, 0, 3000]]), "TIFF"), np.uint8([[[0] * 3, [64] * 3, [255] * 3]])
    )


def swapped_profile():
    """sRGB, except that its red and blue primaries have changed places."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red : red + 4], profile[blue : blue + 4] = b"bXYZ", b"rXYZ"
    return bytes(profile)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_obeyed(mode):
    image = PIL.Image.fromarray(CLEAN).convert(mode)
    want = np.asarray(image.convert("RGB"))
    assert_pixels(encode(image, icc_profile=swapped_profile()), want[:, :, ::-1], within=2)
    assert_pixels(encode(image, icc_profile=b"not a profile"), want)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_without_its_end_marker_is_whole_but_a_cut_one_is_not(options):
    data = encode(np.tile(CLEAN, (4, 4, 1)), "JPEG", quality=95, **options)
    assert_pixels(data[:-2], Image(data).pixels)
    assert_pixels(PIL.Image.open(io.BytesIO(data[:-2])), Image(data).pixels)
    for share in [0.4, 0.6, 0.9]:
        with pytest.raises(MediaError, match="cut off"):
            Image(data[: int(len(data) * share)])


@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata|Truncated)")
def test_odd_exif():
    # Orientation 6, then a resolution stored as text where a fraction belongs.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    odd = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4)
    for form in ["JPEG", "PNG", "WEBP"]:
        plain = Image(encode(CLEAN, form)).pixels
        assert_pixels(encode(CLEAN, form, exif=odd), np.rot90(plain, -1))
        for broken in [b"Exif\0\0not a header", odd[:20]]:
            assert_pixels(encode(CLEAN, form, exif=broken), plain)


def test_cmyk():
    image = PIL.Image.fromarray(CLEAN).convert("CMYK")
    assert_pixels(encode(image, "TIFF"), CLEAN)
    assert_pixels(encode(image, "JPEG", quality=100), CLEAN, within=3)


def test_an_animation_gives_its_first_frame():
    more = [PIL.Image.fromarray(255 - CLEAN)]
    assert_pixels(encode(CLEAN, "WEBP", lossless=True, save_all=True, append_images=more), CLEAN)


def box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def heic(pixels, quarter_turns):
    """No permissively licensed library writes HEIC, so this rewraps a one-frame HEVC video."""
    import av

    height, width, _ = pixels.shape
    video = io.BytesIO()
    with av.open(video, "w", "mp4") as container:
        track = container.add_stream("libx265", 1, {"x265-params": "log-level=none:lossless=1"})
        track.width, track.height = width, height
        track.codec_context.max_b_frames = 0  # a lone frame has no decoding time otherwise
        container.mux(track.encode(av.VideoFrame.from_ndarray(pixels)) + track.encode(None))
    with av.open(io.BytesIO(video.getvalue())) as container:
        setup = container.streams[0].codec_context.extradata
        data = bytes(next(container.demux()))

    version = bytes(4)
    properties = [
        box(b"hvcC", setup),
        box(b"ispe", version, struct.pack(">II", width, height)),
        box(b"colr", b"nclx", struct.pack(">HHHB", 1, 13, 6, 0)),
        box(b"irot", bytes([quarter_turns])),
    ]
    head = box(b"ftyp", b"heic", version, b"mif1heic")
    meta = box(
        b"meta",
        version,
        box(b"hdlr", version, bytes(4), b"pict", bytes(13)),
        box(b"pitm", version, b"\0\1"),
        box(b"iinf", version, b"\0\1", box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        box(b"iloc", version, struct.pack(">5H2I", 0x4400, 1, 1, 0, 1, len(head) + 8, len(data))),
        box(
            b"iprp",
            box(b"ipco", *properties),
            box(b"ipma", version, struct.pack(">IH5B", 1, 1, 4, 0x81, 2, 3, 0x84)),
        ),
    )
    return head + box(b"mdat", data) + meta


@pytest.mark.parametrize("quarter_turns", [0, 3])
def test_heic(quarter_turns):
    pytest.importorskip("pi_heif")
    pixels = np.kron(GREY_RGB[:4, :6], np.ones((16, 16, 1), np.uint8))
    assert_pixels(heic(pixels, quarter_turns), np.rot90(pixels, quarter_turns), within=2)


def test_heic_without_its_extra_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    monkeypatch.delitem(PIL.Image.OPEN, "HEIF", raising=False)
    with pytest.raises(MediaError, match=r"omni-cpp\[heic\]"):
        Image(box(b"ftyp", b"heic", bytes(4), b"mif1heic"))


@pytest.mark.parametrize("shape", [(1, 1), (50, 4000), (3, 5), (5000, 1)])
def test_odd_shapes(shape):
    pixels = np.resize(CLEAN, (*shape, 3))
    assert_pixels(encode(pixels), pixels)


@pytest.mark.parametrize("name", ["猫 é.png", "A.PNG", "wrong.jpg", "none", "a%03d:b.png"])
def test_names(tmp_path, name):
    (tmp_path / name).write_bytes(encode(CLEAN))
    assert_pixels(tmp_path / name, CLEAN)
    assert_pixels(str(tmp_path / name), CLEAN)


def test_arrays():
    for array in [CLEAN, np.int64(CLEAN), CLEAN / 255, np.uint16(CLEAN) * 257]:
        assert_pixels(array, CLEAN)
    assert_pixels(np.asfortranarray(CLEAN), CLEAN)
    assert_pixels(GREY, GREY_RGB)
    assert not np.shares_memory(Image(CLEAN).pixels, CLEAN)
    assert (Image(CLEAN).max_slices, Image(CLEAN, max_slices=2).max_slices) == (None, 2)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (CLEAN.transpose(2, 0, 1), r"shape is \(3, 12, 20\)"),
        (CLEAN[:0], "shape"),
        (np.float32(CLEAN), "floats from 0 to 1"),
        (CLEAN * np.nan, "nan"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "limit"),
        (None, "NoneType"),
    ],
)
def test_unusable_values(x, cause):
    with pytest.raises(MediaError, match=cause):
        Image(x)


def test_max_slices_is_checked():
    with pytest.raises(MediaError, match="max_slices"):
        Image(CLEAN, max_slices=0)


BAD_FILES = {
    "empty": (b"", "empty"),
    "page": (b"<!DOCTYPE html><html></html>", "not a picture"),
    "postscript": (encode(CLEAN, "EPS"), "not a picture"),
    "cut png": (encode(CLEAN)[:400], "cut off"),
    "cut jpeg": (encode(CLEAN, "JPEG", quality=100)[:-200], "cut off"),
    "cut webp": (encode(CLEAN, "WEBP")[:-50], "cut off"),
    "large": (png_that_claims(17_000, 17_000), "over the limit"),
    "huge": (png_that_claims(10**6, 10**6), "over the limit"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files_are_named_in_one_line(tmp_path, case):
    data, cause = BAD_FILES[case]
    path = tmp_path / "photo.png"
    path.write_bytes(data)
    with pytest.raises(MediaError, match=rf"\A[^\n]*photo\.png: [^\n]*{cause}[^\n]*\Z"):
        Image(path)


def test_paths_that_are_not_usable_files(tmp_path, monkeypatch):
    with pytest.raises(MediaError, match=r"gone\\n\.png.*No such file"):
        Image(tmp_path / "gone\n.png")
    with pytest.raises(MediaError, match="folder"):
        Image(tmp_path)
    monkeypatch.setattr(limits, "MAX_PICTURE_BYTES", 100)
    with pytest.raises(MediaError, match="over the limit"):
        Image(encode(CLEAN))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit():
    pillow_limit = PIL.Image.MAX_IMAGE_PIXELS
    pixels = Image(encode(PIL.Image.new("L", (16320, 12240), 9), "JPEG")).pixels
    assert (pixels.shape, pixels[-1, -1, 2]) == ((12240, 16320, 3), 9)
    assert pillow_limit == PIL.Image.MAX_IMAGE_PIXELS


def test_arrays_need_only_numpy():
    program = """
import sys
sys.modules.update(av=None, PIL=None)
import numpy as np
from omni_cpp.media import Audio, Image
print(Image(np.zeros((2, 3))), *next(Audio(np.zeros(8)).seconds()), flush=True)
Audio(b"RIFF")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "<Image 3 x 2> <Audio 1.00 s>\n"
    assert "pip install" in result.stderr.splitlines()[-1]
