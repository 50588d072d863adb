"""Runs a duplex call a second at a time, from any source of sound."""

from omni_cpp.duplex.blocking import DuplexDriver
from omni_cpp.duplex.driver import AsyncDuplexDriver
from omni_cpp.duplex.mailbox import Mailbox
from omni_cpp.duplex.second import Second

__all__ = ["AsyncDuplexDriver", "DuplexDriver", "Mailbox", "Second"]
