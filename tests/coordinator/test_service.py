from itertools import count
from unittest.mock import patch

import pytest

from nbdist.coordinator.service import Service


@pytest.mark.parametrize("posted_first", [False, True])
def test_a_read_that_a_shutdown_overtakes_is_still_made_once(posted_first):
    service, reads = Service(), count(1)

    def post_and_close(*arguments):
        patcher.stop()
        if posted_first:
            service.post(*arguments)
        service.close()

    (patcher := patch.object(service, "post", post_and_close)).start()
    assert service.read(lambda: next(reads)) == 1
    assert service.closed and next(reads) == 2
