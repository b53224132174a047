import pytest

from nbdist.launch.lookout import hopeless
from nbdist.wire.group import Wait


def wait(kind, members=(), **more):
    return Wait(kind, kind, "group", members, None, **more)


@pytest.mark.parametrize(
    ("blocked", "gone", "blamed"),
    [
        (wait("collective"), set(), None),
        (wait("collective"), {2}, 2),
        (wait("collective", (0, 1)), {2}, None),
        (wait("send", peer=1), {2}, None),
        (wait("recv", peer=2), {2}, 2),
        (wait("recv"), {1}, None),
        (wait("recv"), {1, 2}, 1),
    ],
)
def test_a_death_fails_only_the_waits_that_need_that_rank(blocked, gone, blamed):
    assert hopeless(blocked, rank=0, size=3, gone=gone) == blamed
