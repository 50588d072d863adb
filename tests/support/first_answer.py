"""`python first_answer.py RESULT.json REPLY.wav [--must-speak]`, for .ci/full.d/first-command."""

import json
import re
import sys
from pathlib import Path

import omni_cpp as omni

result = json.loads(Path(sys.argv[1]).read_text("utf-8"))
reply = omni.Audio(sys.argv[2])
print({name: str(value)[:200] for name, value in result.items() if name != "units"})

assert Path(omni.__file__).is_relative_to(sys.prefix), "this is not the installed package"
assert re.match(r"cpu \((avx|neon)", result["device"]), "these are not the tuned kernels"
assert result["input_seconds"] == omni.Audio(omni.example("question")).duration
assert reply.duration >= len(result["units"]) >= result["input_seconds"]
if result["outcome"] == "listened" and "--must-speak" not in sys.argv:
    assert "the model chose to listen" in result["notice"] and not reply.samples.any()
else:
    # Weights that never learned to end a turn speak until the limit, and that is "cut".
    assert result["outcome"] in ("spoke", "cut")
    assert result["text"].strip() and result["speech_seconds"] > 0 and reply.samples.any()
