"""The base of every typed message, and the limits that all of them share."""

import msgspec

PROTOCOL = 1
"""Both ends must speak the same version. Any change to a message's meaning raises it."""

CHUNK = 1 << 20
"""The most raw bytes that travel beside one message. Anything larger is cut to this size."""

MAX_FRAME = CHUNK + 4096
"""ZMQ drops a connection that announces a larger frame, before it allocates for it."""

Bytes = bytes | bytearray | memoryview


class Record(msgspec.Struct, frozen=True):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, tag=True):
    """A whole message. Its class name is its tag on the wire."""
