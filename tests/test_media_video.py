"""Video files as people have them: which frames are picked, and the sound that goes with them."""

import tracemalloc
from fractions import Fraction

import kit
import numpy as np
import pytest
from recordings import picture_numbers, record, sound_file, tone

from omni_cpp.errors import MediaError
from omni_cpp.media import Audio, Image, Video, limits

PCM = "pcm_f32le"


def numbers(parts):
    return [picture_numbers(part) for part in parts if isinstance(part, Image)]


def sound(parts):
    return np.concatenate([part.samples for part in parts if isinstance(part, Audio)])


def flat_seconds(video):
    return [part for second in video.seconds() for part in second]


def kinds(parts):
    return "".join(type(part).__name__[0] for part in parts)


@pytest.mark.parametrize(
    "case", kit.golden("perception")["video"], ids=lambda case: str(case["frame_count"])
)
def test_goldens(case):
    fps = Fraction(case["fps"]).limit_denominator(1001)
    samples = np.arange(case["samples"], dtype=np.float32) + 1
    data = record(
        "mov",
        pictures=("libx264", fps, range(case["frame_count"])),
        sound=(PCM, 16000, [(0, samples)]),
    )
    parts = iter(Video(data, stack_frames=case["stack_frames"]).parts())
    for index, frame in enumerate(case["frames"]):
        assert picture_numbers(next(parts)) == [frame]
        start, length = case["audio_start"][index], case["audio_length"][index]
        want = samples[start : start + length]
        np.testing.assert_array_equal(next(parts).samples, np.pad(want, (0, length - len(want))))
        if case["stacks"] and case["stacks"][index]:
            assert picture_numbers(next(parts)) == case["stacks"][index]
    assert next(parts, None) is None


def test_the_bundled_clip():
    video = Video(kit.MEDIA / "clip.mp4")
    assert [kinds(second) for second in video.seconds()] == ["IA"] * 8
    assert video.duration == 8
    np.testing.assert_array_equal(sound(video.parts()), Audio(kit.MEDIA / "clip.mp4").samples)


@pytest.mark.parametrize(
    ("form", "picture_codec", "sound_codec", "pipe"),
    [
        ("mp4", "libx264", "aac", False),
        ("matroska", "libx264", "aac", False),
        ("mpegts", "libx264", "aac", False),
        ("avi", "mpeg4", "pcm_s16le", False),
        ("webm", "libvpx", "libopus", False),
        ("webm", "libvpx", "libopus", True),
    ],
)
def test_containers(form, picture_codec, sound_codec, pipe):
    pictures, spans = (picture_codec, 30, range(90)), [(0, tone(3, 48000))]
    video = Video(record(form, pictures=pictures, sound=(sound_codec, 48000, spans), pipe=pipe))
    for parts in [flat_seconds(video), video.parts()]:
        assert (kinds(parts), numbers(parts)) == ("IA" * 3, [[0], [30], [60]])
        lag = np.argmax(np.correlate(sound(parts)[15_000:33_000], tone(3)[16_000:32_000])) - 1000
        assert abs(lag) <= 16 * 8  # 8 ms


def test_seconds_with_stacks_and_a_short_end():
    data = record("mov", pictures=("libx264", 10, range(25)), sound=(PCM, 16000, [(0, tone(2.5))]))
    seconds = list(Video(data, stack_frames=5).seconds())
    assert [kinds(second) for second in seconds] == ["IIA"] * 3
    assert [numbers(second) for second in seconds[1:]] == [
        [[10], [12, 14, 16, 18]],
        [[20], [22, 24]],
    ]
    np.testing.assert_array_equal(sound(sum(seconds, ())), np.pad(tone(2.5), (0, 8000)))


@pytest.mark.parametrize(
    ("fps", "want"), [(2, [[0, 5], [10, 15], [20]]), (0.5, [[0], [], [20]]), (1, [[0], [10], [20]])]
)
def test_frame_rates_without_sound(fps, want):
    video = Video(record("mp4", pictures=("libx264", 10, range(25))), fps=fps)
    assert [[picture_numbers(image)[0] for image in second] for second in video.seconds()] == want
    assert [picture_numbers(image)[0] for image in video.parts()] == [
        n for row in want for n in row
    ]


def test_a_raw_stream_without_timestamps():
    video = Video(record("h264", pictures=("libx264", 25, range(60))))
    assert numbers(flat_seconds(video)) == numbers(video.parts()) == [[0], [25], [50]]


def test_no_picture_track():
    video = Video(sound_file("wav", PCM, tone(2.1)))
    assert [kinds(second) for second in video.seconds()] == ["A"] * 3
    np.testing.assert_array_equal(sound(flat_seconds(video)), np.pad(tone(2.1), (0, 14400)))
    np.testing.assert_array_equal(sound(video.parts()), tone(2.1))
    assert video.duration == pytest.approx(2.1)


def test_cover_art_is_not_a_picture_track():
    picture = b"\0image/png\0\3\0" + (kit.MEDIA / "small.png").read_bytes()
    frame = b"APIC" + len(picture).to_bytes(4, "big") + bytes(2) + picture
    size = bytes(len(frame) >> shift & 0x7F for shift in (21, 14, 7, 0))
    song = sound_file("mp3", "libmp3lame", tone(2), options={"id3v2_version": "0"})
    assert kinds(flat_seconds(Video(b"ID3\3\0\0" + size + frame + song))) == "AA"


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_phone_rotation(turns, mirrored):
    data = bytearray(record("mp4", pictures=("libx264", 1, range(2))))
    _, plain = flat_seconds(Video(data))
    # A phone held upright writes the matrix of one clockwise turn into the track's header.
    matrix = np.linalg.matrix_power([[0, 1], [-1, 0]], turns) * [-1 if mirrored else 1, 1]
    at = data.index(b"tkhd") + 44
    data[at : at + 24] = (np.pad(matrix, [(0, 0), (0, 1)]) << 16).astype(">i4").tobytes()
    _, shown = flat_seconds(Video(data))
    want = np.rot90(plain.pixels, -turns)
    np.testing.assert_array_equal(shown.pixels, want[:, ::-1] if mirrored else want)


def test_pixels_that_are_not_square():
    (image,) = Video(record("mp4", pictures=("libx264", 1, [0], Fraction(3, 2)))).parts()
    assert image.pixels.shape == (32, 96, 3)


@pytest.mark.parametrize("form", ["mp4", "matroska"])
def test_variable_frame_rate(form):
    times = [0, 1, 2, 3, 9, 11, 12, 41, 50, 51]
    video = Video(record(form, pictures=("mpeg4", 10, times)))
    assert numbers(flat_seconds(video)) == numbers(video.parts()) == [[0], [4], [6], [6], [6], [8]]


def test_sound_that_starts_late_and_has_a_gap():
    spans = [(1.5, tone(0.5)), (2.75, tone(0.5))]
    video = Video(
        record("matroska", pictures=("libx264", 10, range(40)), sound=(PCM, 16000, spans))
    )
    want = np.zeros(64000, np.float32)
    want[24000:32000] = want[44000:52000] = tone(0.5)
    np.testing.assert_array_equal(sound(flat_seconds(video)), want)
    np.testing.assert_array_equal(sound(video.parts()), want)


def test_pictures_that_start_late_and_end_early():
    pictures = ("libx264", 10, range(15, 28))
    video = Video(record("matroska", pictures=pictures, sound=(PCM, 16000, [(0, tone(5))])))
    for parts in [flat_seconds(video), video.parts()]:
        assert numbers(parts) == [[0], [0], [5], [12], [12]]
        np.testing.assert_array_equal(sound(parts), tone(5))


@pytest.mark.slow
def test_an_hour_stays_paired_in_flat_memory(tmp_path):
    # A click marks each second, and the sound's clock runs 0.1% fast: 3.6 s over the hour.
    second = np.zeros(8008, np.float32)
    second[4000] = 0.9
    spans = [(index, second) for index in range(3600)]
    path = tmp_path / "hour.mkv"
    fps = Fraction(3000, 1001)
    record(
        "matroska",
        pictures=("libx264", fps, range(10789)),
        sound=("pcm_u8", 8000, spans),
        path=path,
    )

    tracemalloc.start()
    try:
        for index, (image, audio) in enumerate(Video(path).seconds()):
            assert picture_numbers(image) == [int((index + Fraction(1, 2000)) * fps)]
            assert abs(np.argmax(audio.samples) - 8000) <= 16 * 45  # 45 ms
            if index == 60:
                early = tracemalloc.get_traced_memory()[1]
        assert (index, tracemalloc.get_traced_memory()[1] < early + 2**20) == (3599, True)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("form", "options"), [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("matroska", {})]
)
def test_cut_off_files(tmp_path, form, options):
    path = tmp_path / "cut.mp4"
    tracks = {"pictures": ("libx264", 10, range(50)), "sound": ("aac", 16000, [(0, tone(5))])}
    data = record(form, **tracks, options=options, path=path)
    path.write_bytes(data[: len(data) * 2 // 3])
    for read in [Video.parts, flat_seconds]:
        with pytest.raises(MediaError, match=r"cut\.mp4: .*cut off"):
            read(Video(path))


def test_joined_files_whose_timestamps_restart():
    with pytest.raises(MediaError, match="jump back"):
        flat_seconds(Video(record("mpegts", pictures=("libx264", 10, range(50))) * 2))


def test_limits(monkeypatch):
    with pytest.raises(MediaError, match="6 hours"):
        Video(record("matroska", pictures=("mpeg4", 1, [0, 7 * 3600])))
    with pytest.raises(MediaError, match="6 hours"):
        next(Video(record("webm", pictures=("libvpx", 1, [0, 7 * 3600]), pipe=True)).seconds())
    data = record("mp4", pictures=("libx264", 1, [0]))
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 2000)
    with pytest.raises(MediaError, match="64 x 32 pixels is over the limit"):
        Video(data).parts()


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"fps": float("nan")}, {"stack_frames": 0}, {"stack_frames": 1.5}]
)
def test_bad_options(options):
    with pytest.raises(MediaError, match=next(iter(options))):
        Video(kit.MEDIA / "clip.mp4", **options)
