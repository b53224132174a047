"""Fills a rank's Output widgets, which is how `interact` and `with output:` show things.

A front end does that for a local kernel, by catching the messages of the request that the widget
names. It never sees a rank's requests, so the catching is done here.
"""

import json
from contextlib import suppress

from nbdist.coordinator.outputs import Outputs
from nbdist.wire.jobs import Comm, Displayed, Printed

MAX_WIDGETS = 200
"""Per rank. Beyond it, the oldest start afresh with their next output."""


class Captures:
    def __init__(self) -> None:
        self._open: list[str] = []
        self._outputs: dict[str, Outputs] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def watch(self, comm: Comm) -> None:
        """An Output widget sets its msg_id when it begins to capture, and empties it at the end."""
        if comm.kind != "comm_msg" or b'"msg_id"' not in comm.content:
            return
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            content = json.loads(comm.content)
            widget, begins = str(content["comm_id"]), content["data"]["state"]["msg_id"]
            self._open = [other for other in self._open if other != widget]
            if begins:
                self._open.append(widget)
            elif widget in self._outputs:
                self._outputs[widget].close()

    def catch(self, message: Printed | Displayed) -> Comm:
        """The update that shows this output in the widget that is capturing."""
        widget = self._open[-1]
        outputs = self._outputs[widget] = self._outputs.pop(widget, Outputs("widget"))
        if len(self._outputs) > MAX_WIDGETS:
            self._outputs.pop(next(iter(self._outputs))).close()
        outputs.add(message)
        update = {"method": "update", "state": {"outputs": outputs.shown()}, "buffer_paths": []}
        return Comm("comm_msg", json.dumps({"comm_id": widget, "data": update}).encode())
