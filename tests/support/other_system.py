"""`python other_system.py SYSTEM COMMANDS`: omni-cpp, seeing the Python of Windows or macOS.

It imports every module of the package, and then runs each command of a JSON list. Only the
package's own imports are changed, so other libraries and the native module remain Linux's.
"""

import asyncio
import builtins
import importlib
import json
import os
import pkgutil
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

SYSTEM, COMMANDS = sys.argv[1], json.loads(sys.argv[2])

LINUX_ONLY = {
    "os": "sched_getaffinity sched_setaffinity posix_fallocate posix_fadvise copy_file_range "
    "fdatasync memfd_create pipe2 getxattr setxattr O_TMPFILE O_DIRECT",
    "signal": "SIGRTMIN sigwaitinfo",
    "select": "epoll",
}
POSIX_ONLY = {
    "os": "pread pwrite fork register_at_fork getuid geteuid getgid chown fchown fchmod sysconf "
    "statvfs uname mkfifo killpg setsid nice getloadavg sync lockf O_NONBLOCK O_NOFOLLOW "
    "O_DIRECTORY O_CLOEXEC",
    "signal": "SIGHUP SIGPIPE SIGKILL SIGBUS SIGALRM SIGUSR1 SIGCHLD alarm pause pthread_sigmask",
    "select": "poll select",  # Windows selects only sockets
    "socket": "AF_UNIX SO_REUSEPORT",
    "mmap": "PROT_READ MAP_SHARED MAP_PRIVATE",
}
POSIX_MODULES = {"fcntl", "termios", "tty", "pty", "resource", "pwd", "grp", "readline"}


class Without(ModuleType):
    """A module, less what this system lacks."""

    def __getattr__(self, name):
        tables = [LINUX_ONLY, POSIX_ONLY] if SYSTEM == "win32" else [LINUX_ONLY]
        if any(name in table.get(self.__name__, "").split() for table in tables):
            raise AttributeError(f"{self.__name__}.{name} is not on {SYSTEM}")
        if (self.__name__, name) == ("sys", "platform"):
            return SYSTEM
        return getattr(sys.modules[self.__name__], name)


def import_here(name, scope=None, *rest, **options):
    is_ours = (scope or {}).get("__name__", "").startswith("omni_cpp")
    if is_ours and SYSTEM == "win32" and name in POSIX_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    if is_ours and SYSTEM == "win32" and name == "msvcrt":
        return console
    module = real_import(name, scope, *rest, **options)
    return Without(name) if is_ours and name in ("sys", *POSIX_ONLY) else module


def audit(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(2, "No such file or directory", arguments[0])
    if event in ("os.rename", "os.remove") and SYSTEM == "win32":
        paths = [Path(os.fsdecode(each)) for each in arguments[: 1 + (event == "os.rename")]]
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                opened = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
                if opened.is_file() and any(opened.is_relative_to(p.absolute()) for p in paths):
                    raise PermissionError(13, "The file is being used", str(opened))


def no_signal_handlers(*_):
    raise NotImplementedError


def start_call(call, model, on_start, **options):
    """A second and a half on the tests' sound card, and then the user presses q."""

    def begin():
        on_start()
        sys.modules["sounddevice"].turn(call, 1.5)
        keys.append(b"q")
        os.write(keyboard, b"q")

    hold_call(call, model, on_start=begin, **options)


keys = []
console = SimpleNamespace(kbhit=lambda: bool(keys), getch=keys.pop)
real_import, builtins.__import__ = builtins.__import__, import_here
sys.addaudithook(audit)
if SYSTEM == "win32":
    asyncio.SelectorEventLoop.add_signal_handler = no_signal_handlers
    sys.modules["colorama"] = SimpleNamespace(just_fix_windows_console=lambda: None)
    sys.stdout.reconfigure(encoding="cp1252")
# With -X warn_default_encoding: text must not be read or written in the locale's encoding.
warnings.filterwarnings("error", category=EncodingWarning, module=r"omni_cpp\b")

omni = importlib.import_module("omni_cpp")
for found in pkgutil.walk_packages(omni.__path__, "omni_cpp."):
    if found.name != "omni_cpp.__main__" and ".libomni_" not in found.name:  # CUDA kernels
        importlib.import_module(found.name)

sys.modules["sounddevice"] = importlib.import_module("sound_card").Card()
hold_call, omni.Call.run = omni.Call.run, start_call
# A server stops as soon as it has announced itself.
omni.cli.serve.print = lambda *_: signal.raise_signal(signal.SIGTERM)
for command in COMMANDS:
    if command[0] == "talk":
        keyboard, terminal = os.openpty()
        os.dup2(terminal, 0)
    if status := omni.cli.main(command):
        sys.exit(f"{command} gave {status}")
print("你好")
