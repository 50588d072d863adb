"""Live calls, through this machine's microphone, speaker and camera."""

from omni_cpp.live.call import Call, CallStatus, talk
from omni_cpp.live.devices import SoundDevice, sound_devices

__all__ = ["Call", "CallStatus", "SoundDevice", "sound_devices", "talk"]
