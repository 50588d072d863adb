"""Frames from a camera or the screen."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from omni_cpp.errors import DeviceError
from omni_cpp.media import Image
from omni_cpp.media.pixels import frame_to_array

if TYPE_CHECKING:
    import av

Look = Callable[[], Any]  # gives the present picture, or None

STALL_SECONDS = 10  # without a frame, after which a camera counts as lost
_RETRY_SECONDS = 0.01

_log = logging.getLogger("omni_cpp")


def _address(camera: int | str) -> tuple[str, str, dict[str, str]]:
    """FFmpeg's input device on this system, the camera's name there, and its options."""
    is_number = str(camera).isdecimal()
    if sys.platform == "darwin":
        return "avfoundation", f"{camera}:none", {"framerate": "30"}
    if sys.platform == "win32":
        return "dshow", f"video={_directshow_name(int(camera)) if is_number else camera}", {}
    return "v4l2", f"/dev/video{camera}" if is_number else str(camera), {}


def _directshow_name(number: int) -> str:
    """DirectShow opens a camera only by its name."""
    import av

    try:
        devices = av.enumerate_input_devices("dshow")
    except av.FFmpegError:  # as when there is no device at all
        devices = []
    cameras = [device for device in devices if "video" in device.media_types]
    if number >= len(cameras):
        choices = ", ".join(f"{index} ({each.description})" for index, each in enumerate(cameras))
        cure = f"choose from {choices}" if cameras else "plug one in"
        raise DeviceError(f"there is no camera {number}; {cure}")
    return cameras[number].name


@contextmanager
def open_camera(camera: int | str) -> Iterator[Look]:
    """A thread reads every frame, since a camera that is read once a second gives old ones."""
    import av

    kind, name, options = _address(camera)
    try:
        container = av.open(name, "r", format=kind, options=options)
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise DeviceError(
            f"cannot open the camera {name} ({cause}); plug it in, or choose another"
        ) from None
    latest: av.VideoFrame | None = None
    done = threading.Event()

    def watch() -> None:
        nonlocal latest
        with container, suppress(av.FFmpegError):
            for packet in _packets(container, done):
                with suppress(av.InvalidDataError):  # webcams send a torn JPEG now and then
                    latest = next(iter(packet.decode()), latest)
        latest = None
        if not done.is_set():
            _log.warning("the camera %s stopped; the call goes on without it", name)

    def look() -> Any:
        frame = latest
        return None if frame is None else frame_to_array(frame, "rgb24")

    thread = threading.Thread(target=watch, name="omni-camera", daemon=True)
    thread.start()
    try:
        yield look
    finally:
        done.set()
        thread.join(timeout=2)


def _packets(
    container: av.container.InputContainer, done: threading.Event
) -> Iterator[av.Packet[av.VideoStream]]:
    """Until `done` or the camera's end.

    AVFoundation does not wait for the next frame: it answers EAGAIN, which ends av's iterator.
    """
    retries = 0
    while not done.is_set() and retries * _RETRY_SECONDS < STALL_SECONDS:
        try:
            for packet in container.demux(video=0):
                if done.is_set():
                    break
                retries = 0
                yield packet
            return
        except BlockingIOError:
            retries += 1
            time.sleep(_RETRY_SECONDS)


@contextmanager
def open_screen() -> Iterator[Look]:
    from PIL import ImageGrab

    try:
        ImageGrab.grab()
    except OSError as error:
        raise DeviceError(
            f"cannot capture the screen ({error}); run on a desktop that allows screenshots"
        ) from None
    is_lost = False

    def look() -> Any:
        nonlocal is_lost
        try:
            return None if is_lost else ImageGrab.grab()
        except OSError as error:
            is_lost = True
            _log.warning("cannot capture the screen (%s); the call goes on without it", error)
            return None

    yield look


def to_frames(picture: Any) -> list[Image]:
    if picture is None:
        return []
    return [picture if isinstance(picture, Image) else Image(picture)]
