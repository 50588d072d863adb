"""A server with encoder workers, all real processes, gives what one process gives."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import kit
import openai
import pytest
from probing import second
from serving import PATIENCE, Server, complete, encode, eventually, jpeg, part, user

import omni_cpp as omni

ALONE = {"seed": 1, "max_tokens": 8, "sampling": omni.Sampling(min_tokens=8)}


def ask(server, *parts, key="ours"):
    answer = complete(server.openai(), user(*parts, "Why?"), prompt_cache_key=key)
    return answer.choices[0].message.content


def picture(name):
    return omni.Image(kit.MEDIA / name)


def test_workers_share_the_work_and_may_die(tiny_folder, tiny):
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            return stack.enter_context(Server(tiny_folder, *flags, **options))

        workers = [start("--role", "encoder") for _ in range(2)]
        urls = [flag for worker in workers for flag in ("--encoder", worker.url)]
        blind = start(*urls, "--language-only", "--encoder-seconds", PATIENCE)
        sighted = start(*urls[:2], "--encoder-seconds", 2)
        strangers = {
            "another model or precision": start(*urls, "--precision", "fast"),
            "another API key": start(*urls, key="other"),
        }
        for cause, stranger in strangers.items():
            assert stranger.process.wait(PATIENCE) == 1 and cause in stranger.log
        assert workers[0].request("POST", "/v1/chat/completions").status_code == 404
        assert workers[0].request("POST", "/v1/encoder?precision=exact").status_code == 400

        # Slices fan out, and their rows are kept.
        parts = [part("image", "large.png"), part("audio", "question.wav")]
        media = [picture("large.png"), omni.Audio(kit.MEDIA / "question.wav")]
        assert ask(blind, *parts) == ask(blind, *parts) == tiny.chat([*media, "Why?"], **ALONE).text
        jobs = [worker.metric("omni_stage_steps_total") for worker in workers]
        assert min(jobs) > 0 and blind.metric("omni_encodings_total", source="cache") == sum(jobs)
        assert blind.metric("omni_media_wait_seconds_count") == 2

        # Another client's equal media is encoded again.
        ask(blind, *parts, key="theirs")
        assert sum(worker.metric("omni_stage_steps_total") for worker in workers) == 2 * sum(jobs)

        # A call's frames go out, even those that a chat has sent, and its sound stays.
        ask(blind, part("image", jpeg()))
        jobs = [worker.metric("omni_stage_steps_total") for worker in workers]
        config = {"force_listen_count": 0, "generate_audio": False, "seed": 0}
        with blind.call({"config": config, "prompt_cache_key": "ours"}, "video") as call:
            call.say(0, video_frames=[encode(jpeg())])
            text = call.hear(1)[0]["text"]
        sampling = omni.Sampling(force_listen_count=0)
        with tiny.session("duplex", speak=False, seed=0, sampling=sampling) as alone:
            alone.prefill(omni.Image(jpeg()), second(0))
            assert text == next(alone.generate()).text
        assert sum(worker.metric("omni_stage_steps_total") for worker in workers) == sum(jobs) + 1

        # Small work stays where there is a tower, and so does what a stalled worker does not do.
        failures = sighted.metric("omni_encoder_failures_total")
        workers[0].process.send_signal(signal.SIGSTOP)
        assert (
            ask(sighted, part("image", "small.png"))
            == tiny.chat([picture("small.png"), "Why?"], **ALONE).text
        )
        assert sighted.metric("omni_encoder_failures_total") == failures
        want = tiny.chat([picture("tall.png"), "Why?"], **ALONE).text
        assert ask(sighted, part("image", "tall.png")) == want
        assert sighted.metric("omni_encoder_failures_total") > failures

        # A request that waits for a worker holds up no other, and outlives that worker.
        done = blind.metric("omni_encodings_total", source="remote")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(ask, blind, part("image", "tall.png"))
            eventually(lambda: blind.metric("omni_encodings_total", source="remote") > done)
            assert ask(blind) == tiny.chat("Why?", **ALONE).text and not waiting.done()
            workers[0].process.kill()
            assert waiting.result() == want

        workers[1].process.kill()
        with pytest.raises(openai.InternalServerError, match="no encoder worker"):
            ask(blind, part("image", "small.png"))
        with blind.call(mode="video") as call:
            call.say(0, video_frames=[encode(jpeg("small.png"))])
            (delta,) = call.hear(1)
            assert (delta["metrics"]["vision_tokens"], delta["dropped_frames"]) == (0, 1)
        assert ask(blind, part("audio", "talk.wav"), part("image", "tall.png"))
