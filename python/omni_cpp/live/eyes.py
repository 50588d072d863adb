"""Frames from a camera or the screen."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from omni_cpp.errors import DeviceError
from omni_cpp.media import Image

if TYPE_CHECKING:
    import av

Look = Callable[[], Any]  # gives the present picture, or None

_log = logging.getLogger("omni_cpp")


def _address(camera: int | str) -> tuple[str, str, dict[str, str]]:
    """FFmpeg's input device on this system, the camera's name there, and its options."""
    if sys.platform == "darwin":
        return "avfoundation", f"{camera}:none", {"framerate": "30"}
    return "v4l2", f"/dev/video{camera}" if str(camera).isdigit() else str(camera), {}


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
        try:
            for packet in container.demux(video=0):
                if done.is_set():
                    return
                try:
                    latest = next(iter(packet.decode()), latest)
                except av.InvalidDataError:  # webcams send a torn JPEG now and then
                    continue
        except av.FFmpegError:
            pass
        finally:
            latest = None
            container.close()
        _log.warning("the camera %s stopped; the call goes on without it", name)

    def look() -> Any:
        frame = latest
        return None if frame is None else frame.to_ndarray(format="rgb24")

    thread = threading.Thread(target=watch, name="omni-camera", daemon=True)
    thread.start()
    try:
        yield look
    finally:
        done.set()
        thread.join(timeout=2)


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
