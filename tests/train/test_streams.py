"""An IterableDataset trains to one machine's result, and resumes."""

import pytest
import torch

from nbdist import CellError

STREAMS = """
import random
from torch.utils.data import IterableDataset, get_worker_info

class Shuffled(IterableDataset):
    def __init__(self, first=0, step=1): self.rows = range(first, 70, step)
    def __iter__(self):
        worker, data = get_worker_info(), Rows(70)
        rows = list(self.rows[worker.id :: worker.num_workers] if worker else self.rows)
        random.shuffle(rows)
        return (data[row] | {"x": data.x[row] + 0.1 * torch.randn(8)} for row in rows)

def hugging_face():
    import datasets
    data = Rows(70)
    table = datasets.Dataset.from_dict({"x": data.x.tolist(), "y": data.y.tolist()})
    return table.to_iterable_dataset(5).shuffle(seed=1, buffer_size=16).with_format("torch")

def fit(share, stream, workers=0, stop=None, **options):
    torch.manual_seed(0); random.seed(0)
    model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = share(model, optimizer, DataLoader(stream, 16, num_workers=workers), **options)[2]
    for epoch in range(3) if share is alone else loader.epochs(3):
        getattr(stream, "set_epoch", int)(epoch)
        for items in loader:
            if stop and loader.step == stop: raise KeyboardInterrupt
            optimizer.zero_grad(); F.cross_entropy(model(items["x"]), items["y"]).backward()
            optimizer.step()
    return model.state_dict()
"""


@pytest.mark.parametrize("stream", ["Shuffled()", "Shuffled(), 2", "hugging_face()"])
def test_it_is_one_machines_through_a_stop_and_a_resume(pair, tmp_path, stream):
    options = f"max_rows=[None, 3][rank], checkpoint={str(tmp_path)!r}"
    pair.run(STREAMS)
    assert (
        pair.run(f"fit(prepare, {stream}, stop=7, {options})", check=False)[0].state
        == "interrupted"
    )
    result = pair.run(f"got = fit(prepare, {stream}, {options}); expected = fit(alone, {stream})")
    assert "after step 7:" in result[0].stdout
    for got, expected in pair.pull("got, expected"):
        torch.testing.assert_close(got, expected)


def test_a_stream_that_is_split_by_rank_is_refused(pair):
    with pytest.raises(CellError, match="streams differ in batch 0"):
        pair.run(f"{STREAMS}fit(prepare, Shuffled(rank, 2))")


def test_a_stream_with_no_length_can_be_prepared_again_while_its_loader_lives(pair):
    pair.run(f"""{STREAMS}
for _ in range(2):
    model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = prepare(model, optimizer, DataLoader(Shuffled(), 16))[2]
""")
    assert pair.pull("loader.step") == [0, 0]
