from .runtime import Device

def has_driver() -> bool: ...
def built_for(emulated: bool, /) -> str: ...
def describe(device: Device, /) -> tuple[str, int, int]: ...
def plan_memory(
    device: str,
    exact: bool,
    exact_speech: bool,
    folder: bytes,
    decoder: bytes,
    eight_bit_cache: bool,
    context: int,
    room: int | None,
    /,
) -> tuple[int, int, int, int, bool]: ...
