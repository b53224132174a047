import pytest

from nbdist.launch.lookout import Departure, hopeless
from nbdist.wire.group import Wait

LEFT, DIED = Departure("left", orderly=True), Departure("died", orderly=False)


def wait(kind, members=(), **more):
    return Wait(kind, kind, "group", members, None, **more)


@pytest.mark.parametrize(
    ("blocked", "gone", "blamed"),
    [
        (wait("collective"), {}, None),
        (wait("collective"), {2: LEFT}, 2),
        (wait("collective", (0, 1)), {2: DIED}, None),
        (wait("collective", matched=True), {2: LEFT}, None),
        (wait("collective", matched=True), {2: DIED}, 2),
        (wait("send", peer=1), {2: DIED}, None),
        (wait("recv", peer=2), {2: LEFT}, 2),
        (wait("recv"), {1: LEFT}, None),
        (wait("recv"), {1: LEFT, 2: LEFT}, 1),
    ],
)
def test_a_departure_fails_only_the_waits_that_need_that_rank(blocked, gone, blamed):
    assert hopeless(blocked, rank=0, size=3, gone=gone) == blamed
