"""Whatever the order of arrival, nobody waits for ever, and nobody takes memory without a slot."""

import asyncio
import multiprocessing
import os

import kit
import pytest

import omni_cpp as omni
from omni_cpp.engine import VoiceRecording, admission
from omni_cpp.engine.tasks import within


def run(main):
    """A deadlock fails the test, and does not hang it."""
    return asyncio.run(within(30, main, TimeoutError("it never ended")))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_a_request_with_a_slot_awaits_no_prefix_from_one_without(tiny):
    engine = omni.Engine(tiny, max_replies=1)

    def ask(**options):
        return engine.chat("1" * 100, cache_key="same", max_tokens=1, **options)

    async def main():
        with engine.ticket() as ticket:
            await ticket.wait()
            others = asyncio.gather(ask(), ask())
            await until(lambda: engine.status.waiting["reply"] == 2)
            await ask(ticket=ticket)
        return await others

    assert all(reply.usage.cached_tokens >= 100 for reply in run(main()))


def test_a_request_with_a_slot_is_not_held_back_by_earlier_tickets(tiny, monkeypatch):
    monkeypatch.setattr(admission, "PREPARED_AHEAD", 0)
    engine = omni.Engine(tiny, max_replies=1)

    async def main():
        with engine.ticket(), engine.ticket() as later:
            await later.wait()
            return await engine.chat("Hello", ticket=later, max_tokens=1)

    assert len(run(main()).tokens) == 1


def test_a_ticket_that_was_given_up_is_refused(tiny):
    engine = omni.Engine(tiny, max_replies=1)

    async def main():
        with engine.ticket() as ticket:
            pass
        for late in (ticket.wait(), engine.chat("Hello", ticket=ticket)):
            with pytest.raises(omni.Error, match="given up"):
                await late
        async with engine.session():
            session = engine.session()
            opening = asyncio.ensure_future(session)
            await until(lambda: engine.status.waiting["reply"])
            await session.close()
            with pytest.raises(omni.Error, match="given up"):
                await opening

    run(main())
    assert engine.status.running["reply"] == 0


def test_two_waits_on_one_ticket_take_one_slot(tiny, monkeypatch):
    monkeypatch.setattr(admission, "UPDATE_SECONDS", 0.01)
    engine = omni.Engine(tiny, max_replies=2)

    async def main():
        with engine.ticket() as ticket:
            async with engine.session(), engine.session():
                both = asyncio.gather(ticket.wait(), ticket.wait())
                await until(lambda: engine.status.waiting["reply"])
            await both

    run(main())
    assert engine.status.running["reply"] == 0


def test_a_spoken_reply_prepares_no_voice_until_it_has_a_slot(tiny):
    engine, sound = omni.Engine(tiny, max_replies=1), omni.Audio(kit.MEDIA / "question.wav")
    voice = VoiceRecording(omni.Audio(sound.samples[:32000]), None)
    options = {"speak": True, "voice": voice, "sampling": omni.Sampling(flow_steps=1)}

    async def main():
        before, stream = engine.status.steps["flow"], engine.stream("Hello", **options)
        async with engine.session():
            entering = asyncio.create_task(stream.__aenter__())
            await until(lambda: engine.status.waiting["reply"] or entering.done())
            while_waiting = engine.status.steps["flow"] - before
        await entering
        await stream.__aexit__()
        return while_waiting, engine.status.steps["flow"] - before

    assert run(main()) == (0, 1)


def test_a_stream_that_was_left_early_has_no_reply(tiny):
    async def main():
        async with omni.Engine(tiny).stream("Hello") as stream:
            pass
        with pytest.raises(omni.Error, match="before its end"):
            await stream.finish()

    run(main())


def test_reading_a_busy_session_is_refused_and_harms_nothing(tiny):
    async def main():
        async with omni.Engine(tiny).session("streaming") as session:
            feeding = asyncio.create_task(session.prefill("Hello"))
            await asyncio.sleep(0)
            with pytest.raises(omni.Error, match="another task"):
                _ = session.context_length
            await feeding
            return session.context_length

    assert run(main()) > 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_engine_works_in_a_forked_child(tiny):
    if not tiny.device.startswith("cpu"):
        pytest.skip("a model on a GPU does not survive a fork")

    def ask():
        (reply,) = omni.Engine(tiny).map(["Hello"], max_tokens=2, seed=0)
        return reply.tokens

    def compare():
        assert ask() == tokens

    tokens = ask()
    child = multiprocessing.get_context("fork").Process(target=compare)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
