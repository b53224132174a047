"""Messages on a plain TCP stream: two lengths, the message, then the raw bytes beside it."""

import asyncio
import struct
from typing import BinaryIO

from nbdist.errors import ProtocolError
from nbdist.wire.message import Bytes, Message, encode

_LENGTHS = struct.Struct("!II")


def frame(message: Message, blob: Bytes = b"") -> bytes:
    body = encode(message)
    return b"".join((_LENGTHS.pack(len(body), memoryview(blob).nbytes), body, blob))


def _lengths(head: bytes, limit: int) -> tuple[int, int]:
    body, blob = _LENGTHS.unpack(head)
    if body + blob > limit:
        raise ProtocolError(f"A frame of {body + blob} bytes is over the limit of {limit}.")
    return body, blob


async def read_frame(reader: asyncio.StreamReader, limit: int) -> tuple[bytes, bytes]:
    """Raises EOFError when the stream ends."""
    body, blob = _lengths(await reader.readexactly(_LENGTHS.size), limit)
    return await reader.readexactly(body), await reader.readexactly(blob)


def read_frame_blocking(stream: BinaryIO, limit: int) -> tuple[bytes, bytes]:
    """Raises EOFError when the stream ends."""

    def exactly(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    body, blob = _lengths(exactly(_LENGTHS.size), limit)
    return exactly(body), exactly(blob)
