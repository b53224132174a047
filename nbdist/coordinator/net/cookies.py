"""Keeps Jupyter's login cookie from the server behind a forwarded port.

A browser sends a host's cookies to all of its ports. Another host name would not help: Safari does
not resolve names under `localhost`, and a worker's page can call the same port by Jupyter's name.
"""

import re
import socket
from collections.abc import Callable

_LOGIN = re.compile(rb"(?:^cookie:|;) *(?:username|jupyterhub)-[^=;]*=([^;\r\n]*)", re.IGNORECASE)
_VERSIONS = (b" HTTP/1.1\r\n", b" HTTP/1.0\r\n")
_LENGTH = re.compile(rb"content-length: *(\d{1,19})\s*$", re.IGNORECASE)
_CHUNKED = re.compile(rb"transfer-encoding:.*chunked", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"[0-9a-f]+", re.IGNORECASE)


class LoginFilter:
    """Overwrites that cookie's value in the HTTP requests of one connection.

    No byte is added, dropped or held back, so a protocol that waits for an answer gets it. Bodies
    pass as they are, and so does all that follows a line which begins no request.
    """

    def __init__(self) -> None:
        self._line = b""
        self._on_line: Callable[[bytes], None] | None = self._request_line
        """Takes the next whole line. None once the connection is known to be no longer HTTP."""
        self._body = 0
        """Bytes to pass before the next line."""
        self._length, self._chunked = 0, False

    def filter(self, data: bytes) -> bytes:
        result, start = bytearray(data), 0
        while start < len(data) and self._on_line:
            if self._body:
                end = min(start + self._body, len(data))
                self._body -= end - start
            else:
                end = data.find(b"\n", start) + 1 or len(data)
                line = self._line + data[start:end]
                if self._on_line == self._request_line:
                    line = line[-len(_VERSIONS[0]) :]  # another protocol's may have no end
                elif line[:7].lower() == b"cookie:":
                    result[start:end] = _LOGIN.sub(_overwritten, line)[len(self._line) :]
                self._line = b"" if line.endswith(b"\n") else line
                if not self._line:
                    self._on_line(line)
            start = end
        return bytes(result)

    def _request_line(self, line: bytes) -> None:
        self._on_line = self._header if line in _VERSIONS else None

    def _header(self, line: bytes) -> None:
        if length := _LENGTH.match(line):
            self._length = int(length[1])
        elif _CHUNKED.match(line):
            self._chunked = True
        elif line.isspace():
            self._on_line = self._chunk_size if self._chunked else self._request_line
            self._body, self._length, self._chunked = self._length, 0, False

    def _chunk_size(self, line: bytes) -> None:
        if (digits := _CHUNK_SIZE.match(line)) and (size := int(digits[0], 16)):
            self._body = size + len(b"\r\n")
        else:
            self._on_line = self._header  # trailers follow the last chunk


def _overwritten(cookie: re.Match[bytes]) -> bytes:
    return cookie[0][: cookie.start(1) - cookie.start()].ljust(len(cookie[0]), b"x")


class FilteredSocket(socket.socket):
    """Takes over a caller's connection. What `recv` returns has passed a `LoginFilter`."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection.family, connection.type, fileno=connection.detach())
        self._logins = LoginFilter()

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        return self._logins.filter(super().recv(size, flags))
