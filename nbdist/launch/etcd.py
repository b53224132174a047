"""The few calls that a rendezvous needs of etcd's v3 API, by its JSON gateway."""

import base64
import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from nbdist.errors import NbdistError, UsageError

PORT = 2379


class EtcdError(NbdistError, RendezvousConnectionError):
    """etcd did not answer, or refused."""


@dataclass(frozen=True)
class Entry:
    value: bytes
    revision: int


def read_endpoint(text: str) -> tuple[str, str, int]:
    """The scheme, which may be empty, the host and the port."""
    text = text.strip() or "127.0.0.1"
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.hostname and parts.scheme in ("", "http", "https") and "," not in text:
            return parts.scheme, parts.hostname, parts.port or PORT
    raise UsageError(
        f"{text!r} is not the address of one etcd. Give it as --rdzv_endpoint=192.168.1.20:{PORT}"
    )


class Etcd:
    """Each call makes its own connection, so any thread may call."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        self._host, self._port, self._tls, self._timeout = host, port, tls, timeout

    def get(self, key: str) -> Entry | None:
        return _entry(self._call("kv/range", key=_encode(key)))

    def count(self, prefix: str) -> int:
        """How many keys start with `prefix`, which ends in a slash."""
        keys = {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + "0")}
        return int(self._call("kv/range", **keys, count_only=True).get("count", 0))

    def put(self, key: str, value: bytes, lease: int) -> None:
        self._call("kv/put", key=_encode(key), value=_encode(value), lease=str(lease))

    def swap(self, key: str, revision: int, value: bytes, lease: int) -> tuple[bool, Entry | None]:
        """Put if the key is still at `revision`, 0 meaning absent. Also gives what it holds now."""
        name = _encode(key)
        read = {"request_range": {"key": name}}
        write = {"request_put": {"key": name, "value": _encode(value), "lease": str(lease)}}
        unchanged = {"key": name, "target": "MOD", "mod_revision": str(revision)}
        reply = self._call("kv/txn", compare=[unchanged], success=[write, read], failure=[read])
        # The gateway leaves out whatever is false, zero or empty.
        return "succeeded" in reply, _entry(reply["responses"][-1]["response_range"])

    def await_key(self, key: str, seconds: float) -> Entry | None:
        """The entry, as soon as there is one, or None after about `seconds`."""
        reply = self._call("kv/range", key=_encode(key))
        if entry := _entry(reply):
            return entry
        since = str(int(reply["header"]["revision"]) + 1)
        watch = {"create_request": {"key": _encode(key), "start_revision": since}}
        with suppress(EtcdError), self._post("watch", watch, seconds) as changes:
            any(b'"events"' in line for line in changes)
        return self.get(key)

    def grant(self, seconds: int) -> int:
        return int(self._call("lease/grant", TTL=seconds)["ID"])

    def renew(self, lease: int) -> bool:
        """False if it has run out."""
        return "TTL" in self._call("lease/keepalive", ID=str(lease)).get("result", {})

    def revoke(self, lease: int) -> None:
        self._call("kv/lease/revoke", ID=str(lease))

    def _call(self, method: str, **request: object) -> dict[str, Any]:
        with self._post(method, request, self._timeout) as response:
            status, body = response.status, response.read()
        try:
            reply = json.loads(body)
        except ValueError:
            reply = None
        if isinstance(reply, dict) and status == 200 and reply.keys() & {"header", "result"}:
            return reply
        if isinstance(reply, dict) and "code" in reply:
            raise EtcdError(f"etcd at {self} refused: {reply.get('message')}")
        raise EtcdError(
            f"What answers at {self} is not the v3 API of etcd 3.4 or later (HTTP {status}). "
            f"Give etcd's client port, usually {PORT}."
        )

    @contextmanager
    def _post(
        self, method: str, request: object, timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, self._port, timeout=timeout)
        )
        try:
            with closing(connection):
                connection.request("POST", f"/v3/{method}", json.dumps(request))
                with connection.getresponse() as response:
                    yield response
        except ssl.SSLError as error:
            raise EtcdError(
                f"TLS with etcd at {self} failed ({error.strerror or error}). "
                "Check --rdzv_conf=cacert=FILE,cert=FILE,key=FILE."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or str(error).strip()[:80]
            raise EtcdError(
                f"No etcd answers at {self} ({why}). Start one there with\n"
                f"  etcd --listen-client-urls http://0.0.0.0:{self._port} "
                f"--advertise-client-urls http://{self}\n"
                "or use --rdzv_backend=c10d, which needs no server."
            ) from None

    def __str__(self) -> str:
        return f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _entry(reply: dict[str, Any]) -> Entry | None:
    for found in reply.get("kvs", ()):
        return Entry(base64.b64decode(found.get("value", "")), int(found["mod_revision"]))
    return None
