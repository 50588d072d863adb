"""A live session does not encode a frame that has not changed, and gives the same results."""

import asyncio

import kit
import numpy as np
import pytest
from probing import ids, second, summary, tapped

import omni_cpp as omni
from omni_cpp import bench

SCREEN = omni.Image(kit.MEDIA / "frame0.png").pixels
WITH_CURSOR = SCREEN.copy()
WITH_CURSOR[-1, -1, -1] ^= 1


@pytest.fixture(scope="module")
def fast(model_of):
    return model_of("tiny", "fast")


def open_session(model, mode):
    sampling = omni.Sampling(force_listen_count=0)
    return model.session(mode, speak=False, sampling=sampling, seed=0)


def play(model, session, *frames):
    """How many views the tower encoded, and all that came of the second."""
    with tapped(model, "vision.tower") as seen:
        session.prefill(*frames, second(0))
        events = summary(session.generate(max_tokens=3))
    return len(seen["vision.tower"]), (events, session.logits.tobytes(), session.tokens)


@pytest.mark.parametrize("mode", ["duplex", "streaming"])
def test_only_a_changed_frame_is_encoded(fast, mode, tmp_path):
    """The twin is reloaded before each second, and so has no earlier frame to compare with."""
    encoded = []
    with open_session(fast, mode) as session:
        for pixels in (SCREEN, SCREEN, None, SCREEN, WITH_CURSOR, WITH_CURSOR):
            frames = [] if pixels is None else [omni.Image(pixels.copy())]
            session.save(tmp_path / "before")
            with fast.resume(tmp_path / "before") as twin:
                views, want = play(fast, twin, *frames)
            assert views == len(frames)
            views, got = play(fast, session, *frames)
            assert got == want
            encoded.append(views)
    assert encoded == [1, 0, 0, 0, 1, 0]


def test_a_frame_and_its_stack_are_both_kept_until_a_reset(fast):
    frames = omni.Image(SCREEN), omni.Image(SCREEN[:, ::-1])
    with open_session(fast, "duplex") as call:
        assert [play(fast, call, *frames)[0] for _ in range(3)] == [2, 0, 0]
        call.reset()
        assert play(fast, call, *frames)[0] == 2


def test_the_same_pixels_in_other_slices_are_encoded_again(fast):
    pixels = omni.Image(kit.MEDIA / "large.png").pixels
    with open_session(fast, "duplex") as call:
        views = [play(fast, call, omni.Image(pixels, slices))[0] for slices in (1, 2, 2)]
    assert views == [1, 3, 0]


def test_every_second_of_a_measurement_pays_for_its_frame(fast):
    work = bench.Workload(fast)
    with work.open_call(0) as call:
        assert all(work.unit(call, "listen_video").stages["vision"] > 0 for _ in range(4))
    with tapped(fast, "vision.tower") as seen:
        omni.Engine(fast).measure_calls()
    assert len(seen["vision.tower"]) == 1


def test_a_still_screen_does_not_lower_what_an_engine_expects_a_frame_to_cost(fast):
    async def costs_of_a_view():
        engine, costs = omni.Engine(fast), []
        async with engine.session("duplex", speak=False) as call:
            for _ in range(3):
                await call.prefill(omni.Image(SCREEN), second(0))
                async for _ in call.generate(force_tokens=ids(fast, "<|listen|>")):
                    pass
                costs.append(engine._admission.costs.view)
        return costs

    first, *later = asyncio.run(costs_of_a_view())
    assert first > 0 and np.array_equal(later, [first, first])
