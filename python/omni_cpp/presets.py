"""OpenBMB's system prompts, letter for letter."""

from __future__ import annotations

from omni_cpp.errors import Error
from omni_cpp.media import Audio
from omni_cpp.options import choose
from omni_cpp.parts import Part
from omni_cpp.voice import Voice

_CLONE_ENGLISH = "Clone the voice in the provided audio prompt."
_IMITATE_TIMBRE = "模仿音频样本的音色并生成新的内容。"
_IMITATE_FEATURES = "模仿输入音频中的声音特征。"
_ASSISTANT_CHINESE = (
    "你的任务是用这种声音模式来当一个助手。请认真、高质量地回复用户的问题。"
    "请用高自然度的方式和用户聊天。你是由面壁智能开发的人工智能助手：面壁小钢炮。"
)
_DEFAULT = (
    "You are a helpful assistant. You can accept audio and text input and output voice and text."
)
_BUILT_IN_VOICE = "Use the <reserved_53> voice."

# By name and language: the text before the clip, and any after it.
_SYSTEM: dict[str, dict[str, tuple[str, ...]]] = {
    "audio_assistant": {
        "en": (
            "Use the voice in the audio prompt to synthesize new content.",
            "You are a helpful assistant with the above voice style.",
        ),
        "zh": (_IMITATE_TIMBRE, _ASSISTANT_CHINESE),
    },
    "audio_roleplay": {
        "en": (_CLONE_ENGLISH, "Try to role-play the character based on the audio prompt above."),
        "zh": (_IMITATE_FEATURES, "假装你是上述音频中的人物，与我进行对话。"),
    },
    "voice_cloning": {"en": (_CLONE_ENGLISH,), "zh": (_IMITATE_FEATURES,)},
    "omni": {
        "en": (_CLONE_ENGLISH, "As an assistant, you will speak using this voice style."),
        "zh": (
            _IMITATE_TIMBRE,
            "请用这种声音风格来为用户提供帮助。 请认真、高质量地回复用户的问题。 "
            "请用高自然度的方式和用户聊天。",
        ),
    },
    "call": {
        "en": (
            _CLONE_ENGLISH,
            "Please assist users while maintaining this voice style. Please answer the user's "
            "questions seriously and in a high quality. Please chat with the user in a highly "
            "human-like and oral style.",
        ),
        "zh": (_IMITATE_TIMBRE, _ASSISTANT_CHINESE),
    },
    "default": {"en": (_DEFAULT,), "zh": (_DEFAULT,)},
}

_DUPLEX = {
    "video_call": dict.fromkeys(("en", "zh"), "Streaming Omni Conversation."),
    "audio_call": {
        "en": "Replicate the tone and style from the input audio. Your task is to be a helpful "
        "assistant using this voice pattern. Please answer the user's questions seriously and in "
        "a high quality. Please chat with the user in a high naturalness style. You are in duplex "
        "mode, where you can listen and speak at the same time.",
        "zh": "扮演一个具有以上声音特征的助手。请认真、高质量地回复用户的问题。"
        "请用高自然度的方式和用户聊天。你处于双工模式，可以一边听、一边说。"
        "你是由面壁智能开发的人工智能助手：面壁小钢炮。",
    },
    "assistant": dict.fromkeys(
        ("en", "zh"), "Streaming Duplex Conversation! You are a helpful assistant."
    ),
}

SYSTEM_PRESETS = tuple(_SYSTEM)
DUPLEX_PRESETS = tuple(_DUPLEX)


def system_parts(
    preset: str, language: str = "en", voice: Voice | Audio | None = None
) -> list[Part]:
    """The parts of a system message for chat or streaming, around the clip of `voice`.

    Without a clip, "audio_assistant" and "audio_roleplay" name a built-in voice by a control
    token, so prefill them with `special=True`.
    """
    before, *after = choose("language", language, choose("preset", preset, _SYSTEM))
    clip = voice.audio if isinstance(voice, Voice) else voice
    if not (clip is None or isinstance(clip, Audio)):
        raise Error(f"voice cannot be a {type(clip).__name__}; use omni.Voice or omni.Audio")
    if preset == "default":
        return [before]
    if clip is not None:
        return [before, clip, *after]
    if preset in ("audio_assistant", "audio_roleplay"):
        return [_BUILT_IN_VOICE, *after]
    if preset == "omni":
        return [""]
    raise Error(f"the preset {preset} needs a clip; give an omni.Audio, or a voice that has one")


def duplex_prompt(preset: str = "video_call", language: str = "en") -> str:
    """The `system` of a duplex session, which adds its voice's clip by itself."""
    return choose("language", language, choose("preset", preset, _DUPLEX))
