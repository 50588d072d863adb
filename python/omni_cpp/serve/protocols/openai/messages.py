"""The requests of OpenAI's API, and what each means to the server."""

# ruff: noqa: RUF012 (Options declares its two tables as class variables)

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from omni_cpp.serve.faults import Refusal
from omni_cpp.serve.protocols.openai.sound_formats import Format
from omni_cpp.serve.protocols.sampling import sampling_fields, sampling_of
from omni_cpp.serve.protocols.schema import (
    CacheOptions,
    Options,
    TokenLimit,
    as_parts,
    either,
    read_strictly,
    unsupported,
)
from omni_cpp.serve.protocols.unsupported import COMPLETION, SPEECH, TRANSCRIPTION
from omni_cpp.serve.request import (
    MAX_MESSAGES,
    NO_LIMIT,
    Media,
    Request,
    VoiceChoice,
    to_seed,
)

MAX_SPEECH_CHARACTERS = 4096
MAX_HINT_CHARACTERS = 16_384  # of a transcription's prompt, languages and keywords together

_SLICES = {"auto": None, "low": 1, "high": 9}  # the most that a picture is cut into, by `detail`
_LABELS = {"model", "user", "metadata", "request_id", "session_id", "safety_identifier"}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _named(voice: object) -> object:
    return {"id": voice} if isinstance(voice, str) else voice


def _linked(link: object) -> object:
    return {"url": link} if isinstance(link, str) else link


class _Link(Options):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class _Inline(Options):
    HARMLESS = {"format"}  # the bytes themselves say which it is

    data: str


class _Part(Options):
    HARMLESS = {"prompt_cache_breakpoint", "cache_control", "uuid"}  # hints for a cache

    type: Literal["text", "image_url", "input_audio", "audio_url", "video_url"]
    text: str | None = None
    image_url: Annotated[_Link | None, BeforeValidator(_linked)] = None
    audio_url: Annotated[_Link | None, BeforeValidator(_linked)] = None
    video_url: Annotated[_Link | None, BeforeValidator(_linked)] = None
    input_audio: _Inline | None = None

    def to_part(self, where: str) -> str | Media:
        for name, value in vars(self).items():
            if value and name not in ("type", self.type):
                raise unsupported(f"{where}.{name}", "give it a part of its own")
        param = f"{where}.{self.type}"
        match getattr(self, self.type):
            case str(text):
                return text
            case _Inline(data=data):
                return Media("audio", data, param)
            case _Link(url=url, detail=detail) if url.startswith("data:"):
                if self.type == "image_url":
                    return Media("image", url, param, _SLICES[detail])
                if detail == "high":
                    raise unsupported(f"{param}.detail", "only a picture has it; leave it out")
                return Media("audio" if self.type == "audio_url" else "video", url, param)
            case _Link():
                message = f"{param}: this server opens no URL or path; send a base64 data: URL"
                raise Refusal(message, code="invalid_media", param=param)
        raise Refusal(f"{param}: Field required", param=param)


class _EarlierSpeech(Options):
    HARMLESS = {"data", "expires_at"}  # the model is shown its own replies as text

    id: str
    transcript: str | None = None


class _Message(Options):
    # What comes along when a client sends an answer back as it got it. The model's template leaves
    # earlier reasoning out.
    HARMLESS = {
        "annotations",
        "parsed",
        "provider_specific_fields",
        "reasoning",
        "reasoning_content",
    }
    UNSUPPORTED = {"tool_calls": ([],), "function_call": (), "tool_call_id": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(as_parts)] = Field(default_factory=list)
    name: str = ""  # tells users apart, whereas the system and the assistant are one each
    audio: _EarlierSpeech | None = None

    def to_message(
        self, where: str, transcripts: Mapping[str, str]
    ) -> tuple[str, list[str | Media]]:
        parts = [part.to_part(f"{where}.content.{at}") for at, part in enumerate(self.content)]
        if self.audio and not any(parts):
            transcript = transcripts.get(self.audio.id, self.audio.transcript)
            parts = [] if transcript is None else [transcript]
        if not parts:
            cause = "its audio has expired; send the transcript" if self.audio else "it is empty"
            raise Refusal(f"{where}.content: {cause}", param=f"{where}.content")
        if self.name and self.role == "user":
            parts.insert(0, f"{self.name}:")
        return "system" if self.role == "developer" else self.role, parts


class _VoiceId(Options):
    id: str


_VoiceName = Annotated[_VoiceId | None, BeforeValidator(_named)]


def _voice(named: _VoiceId | None, recording: str | None, param: str) -> VoiceChoice:
    shown = Media("audio", recording, param) if recording else None
    return VoiceChoice(named.id if named else None, shown)


class _Spoken(Options):
    HARMLESS = {"ref_text"}  # cloning needs no transcript

    voice: _VoiceName = None
    format: Format | None = None
    ref_audio: str | None = None


class _StreamOptions(Options):
    HARMLESS = {"include_obfuscation"}  # padding, which a client throws away
    UNSUPPORTED = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class _Template(Options):
    enable_thinking: bool | None = None
    use_tts_template: bool | None = None


# In vLLM, `length_penalty` ranks beams, so it means something else there.
@sampling_fields(["length_penalty"], repetition_penalty=["repetition_penalty", "repeat_penalty"])
class _Sampled(CacheOptions):
    """How text is drawn, in a chat and in a transcript. The ranges here are the protocol's."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None  # -1 is all
    seed: int | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None  # llama.cpp's name

    def drawing(self, **overrides: Any) -> dict[str, Any]:
        """As the engine's options."""
        limits = (self.max_tokens, self.max_completion_tokens, self.n_predict)
        return {
            "sampling": sampling_of(self, top_k=0 if self.top_k == -1 else None, **overrides),
            "seed": to_seed(self.seed),
            "max_tokens": min(filter(None, limits), default=None),
        }


class Completion(_Sampled):
    HARMLESS = _LABELS | {
        # Speed, price and storage.
        "cache_prompt", "prediction", "prompt_cache_options", "prompt_cache_retention",
        "service_tier", "store", "timings_per_token",
        # Settings of what is refused.
        "guided_decoding_backend", "guided_whitespace_pattern", "parallel_tool_calls",
        "truncation_side",
    }  # fmt: skip
    UNSUPPORTED = COMPLETION

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    modalities: list[Literal["text", "audio"]] = Field(default_factory=list)
    audio: _Spoken = _Spoken()
    ignore_eos: bool = False
    stop: Annotated[
        list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=16)
    ] = Field(default_factory=list)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: _Template = _Template()

    def to_request(self, transcripts: Mapping[str, str]) -> Request:
        speaks, audio = "audio" in self.modalities, self.audio
        if speaks and self.stream and audio.format not in (None, "pcm", "pcm16"):
            raise Refusal("audio.format: streamed speech is pcm16", param="audio.format")
        if audio.ref_audio and not speaks:
            raise unsupported("audio.ref_audio", 'nothing is spoken; add "audio" to modalities')
        return Request(
            messages=[
                message.to_message(f"messages.{index}", transcripts)
                for index, message in enumerate(self.messages)
            ],
            voice=_voice(audio.voice, audio.ref_audio, "audio.ref_audio") if speaks else None,
            options={
                **self.drawing(min_tokens=NO_LIMIT if self.ignore_eos else None),
                "stop": [each for each in self.stop if each],
                "think": self._thinks(),
                "tts_template": self.chat_template_kwargs.use_tts_template,
                "cache_key": self.cache_key(),
            },
        )

    def _thinks(self) -> bool:
        switch = self.chat_template_kwargs.enable_thinking
        if self.reasoning_effort is None:
            return bool(switch)
        thinks = self.reasoning_effort not in ("none", "minimal")
        if switch not in (None, thinks):
            raise unsupported("reasoning_effort", "it contradicts enable_thinking; leave one out")
        return thinks


class Recital(CacheOptions):
    # Cloning needs no transcript, and the last two only say how soon the same bytes arrive.
    HARMLESS = _LABELS | {"ref_text", "stream", "initial_codec_chunk_frames"}
    UNSUPPORTED = SPEECH

    input: str = Field(max_length=MAX_SPEECH_CHARACTERS)
    voice: _VoiceName = either("voice", "speaker")
    ref_audio: str | None = None
    instructions: str = Field("", max_length=MAX_SPEECH_CHARACTERS)
    response_format: Format = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    speed: float = Field(1, ge=0.25, le=4)
    seed: int | None = None

    def to_request(self) -> Request:
        if not self.input.strip():
            raise Refusal("input: there is nothing to say", param="input")
        return Request(
            read_aloud=self.input,
            voice=_voice(self.voice, self.ref_audio, "ref_audio"),
            options={
                "system": self.instructions or None,
                "seed": to_seed(self.seed),
                "cache_key": self.cache_key(),
            },
        )


_Words = Annotated[list[str], BeforeValidator(_listed)]


class Transcription(_Sampled):
    HARMLESS = _LABELS | {"file", "stream_include_usage"}  # the usage is always sent
    UNSUPPORTED = TRANSCRIPTION

    language: str = Field("", max_length=40)
    languages: _Words = Field(default_factory=list)
    keywords: _Words = Field(default_factory=list)
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json"] = "json"
    timestamp_granularities: _Words = Field(default_factory=list)
    stream: bool = False

    @classmethod
    def from_form(cls, items: Iterable[tuple[str, Any]]) -> Transcription:
        """A form has only text. It spells a list as `name[]`, and an object as `name[key]`."""
        grouped: dict[str, list[Any]] = {}
        for spelling, value in items:
            name = spelling.partition("[")[0]
            if name in cls.UNSUPPORTED:
                with suppress(ValueError, TypeError, RecursionError):
                    value = json.loads(str.lower(value))
            if value != "":
                grouped.setdefault(name, []).append(value)
        fields = {name: each[0] if len(each) == 1 else each for name, each in grouped.items()}
        return read_strictly(cls, fields)

    def to_options(self) -> dict[str, Any]:
        """For `Engine.transcribe`."""
        is_verbose = self.response_format == "verbose_json"
        if times := set(self.timestamp_granularities):
            if times != {"segment"}:
                raise unsupported("timestamp_granularities", 'words have no times; use "segment"')
            if not is_verbose:
                cure = 'only response_format "verbose_json" has times'
                raise unsupported("timestamp_granularities", cure)
        if self.stream and is_verbose:
            raise unsupported("stream", 'it has no segments; use it or "verbose_json"')
        languages = list(filter(None, [self.language, *self.languages]))
        if len(", ".join([*languages, *self.keywords, self.prompt])) > MAX_HINT_CHARACTERS:
            cause = f"it and the keywords are over {MAX_HINT_CHARACTERS:,} characters; shorten them"
            raise Refusal(f"prompt: {cause}", param="prompt")
        hints = {"languages": languages, "keywords": self.keywords, "prompt": self.prompt}
        return hints | self.drawing()
