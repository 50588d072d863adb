"""A short conversation in any mode, and the memory that the process holds."""

import os
from pathlib import Path

import kit
from probing import golden_voice, second, summary

import omni_cpp as omni

MODES = ["chat", "streaming", "duplex"]
FRAME = omni.Image(kit.MEDIA / "frame0.png")
SAMPLING = omni.Sampling(force_listen_count=0, flow_steps=2, min_tokens=4)


def open_session(model, mode, seed=5, **options):
    voice = golden_voice("short", audio=second(7))
    return model.session(mode, speak=True, voice=voice, sampling=SAMPLING, seed=seed, **options)


def give(session, index):
    session.prefill(FRAME, second(index), chunk=session.mode == "streaming")


def talk(session, indices):
    results = []
    for index in indices:
        give(session, index)
        results.append((summary(session.generate(max_tokens=6)), session.logits.tobytes()))
    return results


def go_on(session):
    return summary(session.generate(max_tokens=6)), talk(session, [5])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
