"""Tasks that only correct inference on trained weights can do."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from omni_cpp.errors import Error
from omni_cpp.events import SAMPLE_RATE
from omni_cpp.media import Audio, Image
from omni_cpp.model import Model
from omni_cpp.options import Sampling
from omni_cpp.parts import Part

SENTENCE = "The yellow boat is sailing past an old stone bridge."
COLOURS = {"green": (0, 170, 0), "blue": (0, 0, 255)}  # two, so that a guess does not pass

_Answer = tuple[bool, str]


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    answer: str  # or the error
    seconds: float


def run(model: Model, *, text_only: bool = False) -> Iterator[Outcome]:
    tasks: dict[str, Callable[[Model], _Answer]] = {"question": _answer_a_question}
    if not text_only:
        tasks |= {"colour": _name_colours, "speech": _transcribe_own_speech}
    for name, task in tasks.items():
        began = time.monotonic()
        try:
            passed, answer = task(model)
        except Error as error:
            passed, answer = False, str(error)
        yield Outcome(name, passed, answer, round(time.monotonic() - began, 1))


def _ask(model: Model, *parts: Part) -> str:
    return model.chat(parts, sampling=Sampling(temperature=0), max_tokens=24, seed=0).text.strip()


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _answer_a_question(model: Model) -> _Answer:
    answer = _ask(model, "What is the capital of France?")
    return "paris" in _words(answer), answer


def _name_colours(model: Model) -> _Answer:
    y, x = np.ogrid[-224:224, -224:224]
    disc = (x * x + y * y < 160**2)[:, :, None]
    question = "What color is the circle? Answer in one word."
    answers = {
        name: _ask(model, Image(np.where(disc, rgb, 255)), question)
        for name, rgb in COLOURS.items()
    }
    passed = all(COLOURS.keys() & _words(answer) == {name} for name, answer in answers.items())
    return passed, " / ".join(answers.values())


def _transcribe_own_speech(model: Model) -> _Answer:
    speech = model.say(SENTENCE, seed=0).audio
    if speech is None or not speech.any():
        return False, "the speech is silent"
    request = "Please listen to the audio snippet carefully and transcribe the content."
    answer = _ask(model, request, Audio(speech, SAMPLE_RATE))
    said = _words(SENTENCE)
    matches = SequenceMatcher(None, said, _words(answer)).get_matching_blocks()
    return sum(match.size for match in matches) >= 0.8 * len(said), answer
