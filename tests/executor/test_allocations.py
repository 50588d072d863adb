"""A steady second works in memory that it already has. Run as a program, this does the counting."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import omni_cpp as omni
from omni_cpp import bench
from omni_cpp._native import probe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")


def count(folder):
    counter = ctypes.CDLL(None)
    counter.watch_steps(ctypes.c_void_p(probe.STAGE_FUNCTION))
    names = ("mappings", "heap_blocks", "step_blocks")

    def during(work, *arguments):
        before = {name: counter[f"counted_{name}"]() for name in names}
        work(*arguments)
        return {name: counter[f"counted_{name}"]() - before[name] for name in names}

    work = bench.Workload(omni.Model.load(folder, device="cpu", threads=2))
    counts = {"opening": during(lambda: work.model.chat([work.sound], max_tokens=1))}
    for steps in (1, 9):
        sampling = omni.Sampling(force_listen_count=0, flow_steps=steps)
        with work.model.session("duplex", sampling=sampling, context=600, seed=0) as call:
            units = [during(work.unit, call, "speak_video") for _ in range(16)]  # the window slides
        counts[f"steps={steps}"] = units[4:]
    return counts


@pytest.fixture(scope="module")
def counts(tiny_folder, tmp_path_factory):
    counter = tmp_path_factory.mktemp("counter") / "counter.so"
    source = Path(__file__).with_name("count_allocations.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", counter], check=True)
    environment = os.environ | {"LD_PRELOAD": str(counter)}
    return json.loads(
        subprocess.check_output([sys.executable, __file__, tiny_folder], env=environment)
    )


def test_a_steady_step_allocates_nothing(counts):
    assert min(counts["opening"].values()) > 0, "the counter sees nothing"
    for second in counts["steps=1"] + counts["steps=9"]:
        assert second["mappings"] == second["step_blocks"] == 0


def test_the_other_threads_never_use_the_heap(counts):
    """Only a second's inputs and events do, so hundreds more ops add no block."""
    assert counts["steps=1"] == counts["steps=9"]


if __name__ == "__main__":
    print(json.dumps(count(sys.argv[1])))
