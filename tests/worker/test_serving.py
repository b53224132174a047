import asyncio
import signal
from contextlib import suppress

import pytest

from nbdist.system.devices import Devices
from nbdist.worker.agent import Profile
from nbdist.worker.console import Console
from nbdist.worker.serving import serve


class Swallows:
    """Loses the first cancellation, as wait_for does when its wait ends in the same instant."""

    swallowed = False

    def wanted(self):
        return True

    async def find(self, gone):
        with suppress(asyncio.CancelledError):
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()
        self.swallowed = True
        await asyncio.Event().wait()


@pytest.mark.timeout(60)
def test_one_ctrl_c_stops_the_worker_even_if_a_wait_swallows_it(tmp_path):
    finder = Swallows()
    serve(Profile("pc", Devices(("cpu",)), tmp_path), finder, Console())
    assert finder.swallowed
