import pytest

from nbdist.errors import UsageError
from nbdist.system.devices import Hardware, hardware, pick

TWO_CARDS = Hardware(("RTX 4090", "RTX 3060"), cuda_wheel=True, mac=False)
WRONG_WHEEL = Hardware(("RTX 4090",), cuda_wheel=False, mac=False)
NO_CARD = Hardware((), cuda_wheel=True, mac=False)
MAC = Hardware((), cuda_wheel=False, mac=True)


@pytest.mark.parametrize(
    ("asked", "found", "devices"),
    [
        ((None, None, None), TWO_CARDS, "cuda:0 cuda:1"),
        ((3, None, None), TWO_CARDS, "cuda:0 cuda:1 cuda:0"),
        ((None, [1], None), TWO_CARDS, "cuda:1"),
        ((2, None, "CUDA:1"), TWO_CARDS, "cuda:1 cuda:1"),
        ((2, None, "cpu"), TWO_CARDS, "cpu cpu"),
        ((None, None, "mps"), MAC, "mps"),
    ],
)
def test_each_rank_gets_a_device(asked, found, devices):
    picked = pick(*asked, found)
    assert (" ".join(picked.each), picked.warnings) == (devices, ())


@pytest.mark.parametrize(
    ("found", "says"),
    [(WRONG_WHEEL, "RTX 4090, but this torch is a CPU-only"), (NO_CARD, "No NVIDIA"), (MAC, "mps")],
)
def test_no_cuda_is_a_warning_with_its_cause_and_an_error_if_asked_for(found, says):
    picked = pick(None, None, None, found)
    assert picked.each == ("cpu",) and says in picked.warnings[0]
    with pytest.raises(UsageError, match=says):
        pick(None, None, "cuda", found)


@pytest.mark.parametrize(
    "asked", [(0, None, None), (1, [2], None), (1, [0], "cpu"), (1, None, "tpu"), (1, None, "mps")]
)
def test_what_cannot_be_is_refused(asked):
    with pytest.raises(UsageError):
        pick(*asked, TWO_CARDS)


def test_the_wheel_is_read_as_torch_itself_reports_it():
    import torch

    assert hardware().cuda_wheel == (torch.version.cuda is not None)
