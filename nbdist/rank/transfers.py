"""A rank's end of push, pull, put and get. The other end is in nbdist.coordinator.transfers."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbdist.wire import files, files_names, files_receiver, values
from nbdist.wire.pipe import Pipe
from nbdist.wire.values_stream import Reader, framed, send


def _push(pipe: Pipe, namespace: dict[str, Any], workdir: Path) -> None:
    reader = Reader(pipe)
    manifest = reader.record(values.Manifest)
    device = namespace.get("device", "cpu")
    namespace.update(
        values.receive(reader, manifest, pickle=True, namespace=namespace, device=device)
    )


def _pull(pipe: Pipe, namespace: dict[str, Any], workdir: Path) -> None:
    expression, pickle = Reader(pipe).record(tuple[str, bool])
    value = eval(compile(expression.strip(), "<pull>", "eval"), namespace)
    send(pipe, values.Parcel({expression: value}, pickle=pickle).pieces())


def _put(pipe: Pipe, namespace: dict[str, Any], workdir: Path) -> None:
    reader = Reader(pipe)
    offer = reader.record(files.Offer)
    root = workdir / os.path.expanduser(offer.to.replace("\\", "/"))
    files_receiver.receive(pipe, reader, offer, root)
    importlib.invalidate_caches()  # or an import may not see a module that has just arrived


def _get(pipe: Pipe, namespace: dict[str, Any], workdir: Path) -> None:
    reader = Reader(pipe)
    request = reader.record(files.Request)
    with files.explained("read", workdir):
        found = files_names.collect(request.paths, workdir, keep_folders=request.keep_folders)
        sender = files.Sender(found)
    send(pipe, framed(sender.offer))
    send(pipe, sender.pieces(sender.plan(reader.record(files.Holdings))))


TASKS: dict[str, Callable[[Pipe, dict[str, Any], Path], None]] = {
    "push": _push,
    "pull": _pull,
    "put": _put,
    "get": _get,
}
