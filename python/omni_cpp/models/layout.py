"""OpenBMB's repositories, and the names of the files in them."""

OMNI_NAME = "MiniCPM-o-4_5"
CHECKPOINT = f"openbmb/{OMNI_NAME}"
OFFICIAL = f"{CHECKPOINT}-gguf"
OFFICIAL_VOCABULARY_SIZE = 151_748

VISION = f"vision/{OMNI_NAME}-vision-F16.gguf"
AUDIO = f"audio/{OMNI_NAME}-audio-F16.gguf"
TTS = f"tts/{OMNI_NAME}-tts-F16.gguf"
PROJECTOR = f"tts/{OMNI_NAME}-projector-F16.gguf"
TOKEN2WAV = tuple(
    f"token2wav-gguf/{name}.gguf" for name in ("encoder", "flow_matching", "flow_extra", "hifigan2")
)
PROMPT_CACHE = "token2wav-gguf/prompt_cache.gguf"
PARTS = (VISION, AUDIO, TTS, PROJECTOR, *TOKEN2WAV)
# What the runtime reads, by the keyword of `Model.load` that switches it off.
PART_FILES = {"vision": [VISION], "audio": [AUDIO], "speech": [TTS, *TOKEN2WAV, PROMPT_CACHE]}

# A checkpoint has these, and a converted folder has the clip under the same name.
CLIP = "assets/HT_ref_audio.wav"
TOKEN2WAV_SOURCES = ("assets/token2wav/flow.pt", "assets/token2wav/hift.pt")
SPEECH_TOKENIZER = "assets/token2wav/speech_tokenizer_v2_25hz.onnx"
SPEAKER_ENCODER = "assets/token2wav/campplus.onnx"

MODEL_TYPES = ("minicpmo", "qwen3", "llama")  # of the checkpoints that can be converted

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first that is there
ADAPTER_TOWERS = "vit.safetensors"  # which SWIFT's `lora_llm` trains in full
