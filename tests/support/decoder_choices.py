"""Folders of decoders, and what Python and C must both make of them."""

import os

Q4, Q8, F16 = (f"MiniCPM-o-4_5-{quant}.gguf" for quant in ("Q4_K_M", "Q8_0", "F16"))
SPLITS = [f"MiniCPM-o-4_5-F16-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
NOT_UTF8 = os.fsdecode(b"caf\xe9-Q8_0.gguf")
# A folder's names, the quant that is asked for, and the files that are chosen.
CHOICES = [
    ([F16, Q4, Q8], "Q4_K_M", [Q4]),
    ([F16, Q4, Q8], "q8_0", [Q8]),
    ([Q8], "Q4_K_M", [Q8]),
    (["mine.GGUF"], "Q4_K_M", ["mine.GGUF"]),
    ([F16, "my voice.gguf", "imatrix.gguf"], "Q4_K_M", [F16]),
    (["mine_bf16.gguf", "voice.gguf"], "Q4_K_M", ["mine_bf16.gguf"]),
    ([Q4, f"._{Q4}", f"{Q4}.part"], "Q4_K_M", [Q4]),
    ([F16, "mmproj-model-f16.gguf", "MiniCPM-o-4_5-vision-F16.gguf"], "F16", [F16]),
    (["mine.gguf", "hifigan2.gguf", "MiniCPM-o-4_5-tts-F16.gguf"], "F16", ["mine.gguf"]),
    (["a-BF16.gguf", "a.f16.gguf"], "F16", ["a.f16.gguf"]),
    (["Q4_K_M.gguf", "Q8_0.gguf"], "Q8_0", ["Q8_0.gguf"]),
    (["a-custom.gguf", Q4], "custom", ["a-custom.gguf"]),
    (SPLITS[::-1], "Q4_K_M", SPLITS),
    ([*SPLITS, Q4], "F16", SPLITS),
    ([*SPLITS, F16], "F16", [F16]),
    ([SPLITS[0], Q4], "Q4_K_M", [Q4]),
    ([*SPLITS, "MiniCPM-o-4_5-F16-00001-of-00002.gguf"], "F16", SPLITS),
    ([NOT_UTF8, Q4], "Q8_0", [NOT_UTF8]),
]
# The same, with what the refusal says.
REFUSALS = [
    ([F16, Q8, "voice.gguf"], "Q4_K_M", f"0 of its 2 decoders are Q4_K_M (it has {F16}, {Q8})"),
    ([Q4, "z-Q4_K_M.gguf", Q8], "Q4_K_M", f"2 of its 3 decoders are Q4_K_M (it has {Q4}, z-"),
    (["a.gguf", "b.gguf"], "Q4_K_M", "(it has a.gguf, b.gguf)"),
    ([SPLITS[0], SPLITS[2], Q4], "F16", f"{SPLITS[1]} is missing"),
    (SPLITS[1:], "Q4_K_M", f"{SPLITS[0]} is missing"),
]
