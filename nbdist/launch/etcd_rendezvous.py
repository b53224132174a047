"""torch's dynamic rendezvous, kept in etcd by its v3 API.

torch closes a rendezvous for good, so each use of a run id gets a generation of its own. A launcher
joins the current generation if that is open and has a live launcher, and otherwise starts the next.
"""

import atexit
import pickle
import ssl
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from urllib.parse import quote

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    RendezvousBackend,
    create_handler,
)

from nbdist.errors import UsageError
from nbdist.launch.etcd import Etcd, EtcdError, read_endpoint

_KEEP_KEYS = 7200
"""Seconds for which a generation's keys outlive its last launcher."""

_KEEP_PRESENCE = 15
"""Seconds for which a launcher that was killed still counts as live."""


def handler(params: RendezvousParameters) -> RendezvousHandler:
    scheme, host, port = read_endpoint(params.endpoint)
    tls = _tls(params) if (scheme or params.get("protocol")) == "https" else None
    etcd = Etcd(host, port, tls, timeout=params.get_as_int("read_timeout") or 10)
    if "timeout" in params.config:  # The `etcd` backend's name for it.
        params.config.setdefault("join_timeout", params.config["timeout"])
    prefix = params.get("etcd_prefix", "/nbdist").rstrip("/")
    generation = Generation(etcd, f"{prefix}/{quote(params.run_id, safe='')}")
    atexit.register(generation.leave)
    return create_handler(EtcdStore(generation), _State(generation, params.backend), params)


def _tls(params: RendezvousParameters) -> ssl.SSLContext:
    """torch's two etcd backends name these files differently, and either name will do."""
    authority = params.get("cacert") or params.get("ca_cert")
    certificate = params.get("cert") or params.get("ssl_cert")
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, params.get("key") or params.get("ssl_cert_key"))
    except OSError as error:
        raise UsageError(f"A certificate or key in --rdzv_conf cannot be read: {error}") from None
    return context


class Generation:
    """This launcher's place in one generation. All its keys are under `prefix`, on `lease`."""

    def __init__(self, etcd: Etcd, run: str) -> None:
        self.etcd = etcd
        self._run = run
        self._name = uuid.uuid4().hex
        self._presence = etcd.grant(_KEEP_PRESENCE)
        self._left = threading.Event()
        pointer = f"{run}/current"
        while True:
            current = etcd.get(pointer)
            if current and self._is_open(int(current.value)):
                self._enter(int(current.value))
                break
            # Present before it is pointed at, so that nobody takes it for abandoned.
            self._enter(etcd.grant(_KEEP_KEYS))
            revision = current.revision if current else 0
            if etcd.swap(pointer, revision, b"%d" % self.lease, self.lease)[0]:
                break
            etcd.revoke(self.lease)
        threading.Thread(target=self._stay, name="nbdist-etcd", daemon=True).start()

    def leave(self) -> None:
        self._left.set()
        with suppress(EtcdError):
            self.etcd.revoke(self._presence)

    def _is_open(self, lease: int) -> bool:
        if not self.etcd.count(f"{self._run}/{lease}/live/"):
            return False
        state = self.etcd.get(f"{self._run}/{lease}/state")
        return not (state and pickle.loads(state.value).closed)  # As torch is about to load it.

    def _enter(self, lease: int) -> None:
        self.lease = lease
        self.prefix = f"{self._run}/{lease}"
        self.etcd.put(f"{self.prefix}/live/{self._name}", b"", self._presence)

    def _stay(self) -> None:
        while not self._left.wait(_KEEP_PRESENCE / 3):
            with suppress(EtcdError):  # torch's own heartbeat reports an etcd that stays away.
                self.etcd.renew(self.lease)
                if not self.etcd.renew(self._presence) and not self._left.is_set():
                    self._presence = self.etcd.grant(_KEEP_PRESENCE)
                    self._enter(self.lease)


class _State(RendezvousBackend):
    def __init__(self, generation: Generation, name: str) -> None:
        self._etcd, self._lease = generation.etcd, generation.lease
        self._key = f"{generation.prefix}/state"
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def get_state(self) -> tuple[bytes, int] | None:
        entry = self._etcd.get(self._key)
        return (entry.value, entry.revision) if entry else None

    def set_state(self, state: bytes, token: int | None = None) -> tuple[bytes, int, bool] | None:
        written, entry = self._etcd.swap(self._key, token or 0, state, self._lease)
        return (entry.value, entry.revision, written) if entry else None


class EtcdStore(dist.Store):
    """Where the launchers number their ranks and wait for each other at the end."""

    timeout: timedelta

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._etcd, self._lease = generation.etcd, generation.lease
        self._prefix = f"{generation.prefix}/store/"

    def set(self, key: str, value: str | bytes) -> None:
        self._etcd.put(self._prefix + key, _bytes(value), self._lease)

    def get(self, key: str) -> bytes:
        return self._await(key, time.monotonic() + self.timeout.total_seconds())

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout or self.timeout).total_seconds()
        for key in keys:
            self._await(key, deadline)

    def check(self, keys: list[str]) -> bool:
        return all(self._etcd.get(self._prefix + key) for key in keys)

    def add(self, key: str, value: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + value)))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        expected, desired = _bytes(expected_value), _bytes(desired_value)
        if expected and not self.check([key]):
            return expected  # As torch's stores answer.
        return self._update(key, lambda old: desired if old == expected else old)

    def _update(self, key: str, change: Callable[[bytes], bytes]) -> bytes:
        entry, written = self._etcd.get(self._prefix + key), False
        while not written:
            value = change(entry.value if entry else b"")
            revision = entry.revision if entry else 0
            written, entry = self._etcd.swap(self._prefix + key, revision, value, self._lease)
        return value

    def _await(self, key: str, deadline: float) -> bytes:
        # In slices, because Ctrl+C does not wake a socket's read on Windows.
        while not (entry := self._etcd.await_key(self._prefix + key, 1)):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"Nobody set {key} in etcd at {self._etcd} in time.")
        return entry.value


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
