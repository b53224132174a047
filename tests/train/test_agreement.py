"""What the ranks must share is either made the same, or refused before their weights part."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbdist import CellError

LOOP = """
torch.manual_seed(0)
model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1); data = Rows(40)
{before}
loader = prepare(model, optimizer, DataLoader(data, 8), max_rows=[None, 3][rank], {options})[2]
for epoch in loader.epochs(2):
    for items in loader:
        x, y = items["x"], items["y"]
        optimizer.zero_grad(); loss = F.cross_entropy(model(x), y)
        {body}
    {after}
"""
STEP = "loss.backward(); optimizer.step()"


def loop(body=STEP, before="", after="pass", options=""):
    return LOOP.format(body=body, before=before, after=after, options=options)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (
            loop(
                "(loss + other(x).mean()).backward(); optimizer.step(); second.step()",
                "other = nn.Linear(8, 1); second = torch.optim.SGD(other.parameters(), 0.1)",
            ),
            "were not given to prepare",
        ),
        (
            loop("p = model.last.bias; p.grad, = torch.autograd.grad(loss, [p]); optimizer.step()"),
            r"backward\(inputs=parameters\)",
        ),
        (loop(after="optimizer.param_groups[0]['lr'] /= 1 + rank"), "learning rates have parted"),
        (loop(f"{STEP}; model.last.bias.data += x.mean()"), "last.bias differs between rank 0"),
        (loop(after="model.first.weight.data *= 1 + rank"), "first.weight differs"),
        (
            loop(f"{STEP}\n        if rank and loader.step == 2: break"),
            "rank 1 is leaving its loop",
        ),
        (loop("model(x).norm().backward()"), "not a sum or a mean over rows"),
        (loop("torch.dist(model(x), x[:, :3]).backward()"), "not a sum or a mean over rows"),
        (
            loop("w = x[:, 0].exp(); (model(x)[:, 0] * (w / w.sum())).sum().backward()"),
            "divide last",
        ),
        (loop("w = x[:, 0].exp(); (model(x)[:, 0] @ (w / w.sum())).backward()"), "divide last"),
        (loop("w = x[:, :3].exp(); (w / w.mean() * model(x)).mean().backward()"), "divide last"),
        *(
            (loop(f"a = model(x); b = model(x / 2); {loss}.backward()"), "rows with each other")
            for loss in (
                "F.cross_entropy(a @ b.T, torch.arange(len(x)))",
                "F.cosine_similarity((c := torch.cat([a, b]))[:, None], c[None], 2).exp().mean()",
                "torch.cdist(a, b).amin(1).mean()",
                "(a[:, :1] - x[:, 0]).square().mean()",
            )
        ),
        (loop("model(x).backward(torch.ones(len(x), 3))"), "does not start from one number"),
        (
            loop("m = x[:, :3] > 0; ((model(x) * m).sum() / m.sum() + model(x).mean()).backward()"),
            "different divisors",
        ),
        (loop(f"{STEP}; loader.log(accuracy=y)"), "must be one number"),
        (loop(options="keep=[{'seen': set()}]"), "holds a set"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_it_is_refused(pair, cell, words):
    with pytest.raises(CellError, match=words):
        pair.run(cell)


@pytest.mark.parametrize(
    "body",
    [
        "loss.backward(inputs=[model.last.bias]); model.last.bias.grad *= 2; optimizer.step()",
        """a = (model(x) * (x[:, :3] > 0)).sum() / (x[:, :3] > 0).sum(); b = model(x).mean()
        (a + b).backward(); optimizer.step(); losses += [a.item(), b.item()]""",
        """delta = torch.zeros_like(x, requires_grad=True); attack = torch.optim.SGD([delta], 1)
        (-F.cross_entropy(model(x + delta), y, reduction="sum")).backward(); attack.step()
        optimizer.zero_grad(); F.cross_entropy(model(x + delta.detach()), y).backward()
        optimizer.step()""",
        """x.requires_grad_(); slope, = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (loss + (slope.norm(dim=1) - 1).square().mean()).backward(); optimizer.step()""",
        """if (y == 2).any(): loss = loss + model(x)[y == 2].square().mean()
        loss.backward(); optimizer.step(); losses.append(loss.item())""",
        """counted = (x[:, 0] > -0.5).sum().item()
        (model(x)[x[:, 0] > -0.5].sum() / counted).backward(); optimizer.step()""",
        """loss.backward(); F.cross_entropy(model(x), torch.full_like(y, -100)).backward()
        optimizer.step()""",
        "loss.backward(); torch.optim.SGD(model.parameters(), 0.2).step()",
        "w = x[:, 0].exp(); ((model(x)[:, 0] * w).sum() / w.sum()).backward(); optimizer.step()",
        "(model(x) * torch.tensor([0.5, 0.3, 0.2])).sum().backward(); optimizer.step()",
        "(model(x) * 3 * x[:, :3].softmax(1)).mean().backward(); optimizer.step()",
        """labels = torch.where(x[:, 0] > 0, y, -100); out = model(x)
        loss = F.l1_loss(out, x[:, :3]) + F.cross_entropy(out, labels) + (out**2).sum() / 50
        loss.backward(); optimizer.step(); losses.append(loss.item())""",
        """loss = loss + model(data.x[:5]).square().sum() / 5
        loss.backward(); optimizer.step(); losses.append(loss.item())""",
    ],
    ids=[
        "inputs",
        "named terms",
        "attack",
        "penalty",
        "sometimes",
        "item",
        "no token",
        "new",
        "weights",
        "weights of columns",
        "weights within a row",
        "nothing counted on a rank",
        "a sum over rows that every rank has",
    ],
)
def test_it_is_one_machines(pair, body):
    cell = loop(body, before="losses = []")
    lines = [line for line in cell.splitlines() if "prepare(" not in line]
    alone = (
        "\n".join(lines)
        .replace("loader.epochs(2)", "range(2)")
        .replace("in loader", "in DataLoader(data, 8)")
    )
    pair.run(f"{alone}\nexpected = model.state_dict(), losses")
    pair.run(
        f"{cell}\ngot = model.state_dict(), losses\n"
        "torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)"
    )
    assert pair.pull("loader.step") == [10, 10]


SUMMED = """
import torch.utils.data
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return map(Rows(96).__getitem__, range(96))
def fit(share, data, batch, skipped=0, late=None, **options):
    torch.manual_seed(0)
    model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.02)
    loader = share(model, optimizer, DataLoader(data, batch, **options))[2]
    for i, items in enumerate(loader):
        if i < skipped: continue
        out = model(items["x"]); loss = F.cross_entropy(out, items["y"], reduction="sum") / 4
        if late and i >= 6: loss = loss + late(out)
        optimizer.zero_grad(); loss.backward(); optimizer.step()
    return model.state_dict()
def check(*args, **options):
    with patch("nbdist.train.planning.planner.Planner.review"):  # The speeds stay equal.
        torch.testing.assert_close(fit(prepare, *args, **options), fit(alone, *args, **options))
from unittest.mock import patch
"""


@pytest.mark.parametrize("data", ["Rows(96)", "Stream()", "Rows(96), num_workers=rank"])
def test_a_constant_that_equals_the_rows_is_read_after_skipped_batches(pair, data):
    data, _, options = data.partition(", ")
    pair.run(f"{SUMMED}check({data}, 8, skipped=4, {options})")


def test_a_term_that_comes_late_is_right_or_refused_with_advice_that_works(pair):
    pair.run(f"{SUMMED}check(Rows(96), 8, late=lambda out: out.square().sum() / len(out))")
    constant = "check(Rows(96), {}, late=lambda out: out.square().sum() / 4)"
    with pytest.raises(CellError, match=r"weighed wrongly .* cannot share equally"):
        pair.run(constant.format(8))
    pair.run(constant.format(7))


def test_the_advice_for_a_contrastive_loss_works(pair):
    body = "a = model(x); loss = F.cross_entropy(a @ a.T, torch.arange(len(x))); "
    pair.run(loop(f"{body}loader.record(loss); {STEP}"))
    assert pair.pull("loader.step") == [10, 10]
    pair.run(loop(body + STEP), ranks=0)


def test_a_contrastive_loss_is_refused_though_a_slow_rank_is_left_with_one_row(pair):
    body = f"a = model(x); loss = F.cross_entropy(a @ a.T, torch.arange(len(x))); {STEP}"
    slow = "if rank: __import__('time').sleep(0.2)"
    with pytest.raises(CellError, match="rows with each other"):
        pair.run(loop(f"{slow}\n        {body}"))


def test_a_contrastive_term_that_begins_after_a_warm_up_is_refused(pair):
    term = "a = model(x); loss = loss + F.cross_entropy(a @ a.T, torch.arange(len(x)))"
    cell = loop(f"if epoch: {term}\n        {STEP}").replace("[None, 3][rank]", "[5, 5][rank]")
    with pytest.raises(CellError, match="rows with each other"):
        pair.run(cell)


def test_attention_among_a_rows_own_parts_is_no_comparison_of_rows(pair):
    parts = "t = model(x)[:, :, None].repeat(1, 5, 3)"  # 15 is a multiple of both ranks' rows
    pair.run(loop(f"{parts}; loss = (t @ t.mT).softmax(2).square().mean(); {STEP}"))
    assert pair.pull("loader.step") == [10, 10]


def test_two_prepared_loaders_in_one_loop_are_refused_and_the_advice_works(pair):
    pair.run("""
from torch.utils.data import StackDataset, Subset
def fit(share, *datasets, look=False):
    global model
    torch.manual_seed(0)
    model = Net(); optimizer = torch.optim.SGD(model.parameters(), 0.1)
    first, *second = (share(model, optimizer, DataLoader(data, 8))[2] for data in datasets)
    if look: next(held := iter(second.pop()))
    for a, b in zip(first, *second) if second else first:
        loss = F.cross_entropy(model(a["x"]), a["y"]) + model(b["x"]).square().sum() / 50
        optimizer.zero_grad(); loss.backward(); optimizer.step()
    return model.state_dict()
""")
    with pytest.raises(CellError, match=r"two prepared loaders .*StackDataset"):
        pair.run("fit(prepare, Rows(40), Rows(50))")
    assert pair.pull("model.last.bias.grad") == [None, None]
    pair.run("""
both = StackDataset(Rows(40), Subset(Rows(50), range(40)))
torch.testing.assert_close(fit(prepare, both, Rows(9), look=True), fit(alone, both))
""")


@pytest.mark.parametrize("place", ["body", "after"])
def test_in_local_mode_a_break_on_the_loss_is_explained_and_the_advice_works(pair, place):
    def cell(condition):
        line = f"if {condition}: break"
        code = {"body": f"{STEP}\n        {line}", "after": line}[place]
        return loop(**{place: code}, options="sync='local'")

    with pytest.raises(CellError, match=r"each rank's own, so write  if loader.history and"):
        pair.run(cell("loss < 9 * rank"))
    pair.run(cell("loader.history and loader.history[-1]['loss'] < 9"))
    first, second = pair.pull("loader.step")
    assert first == second < 10


def test_what_a_rank_has_drawn_in_a_batch_that_another_skipped_is_undone(pair):
    body = f"if {{}} loader.batch == 1: continue\n        {STEP}; torch.rand(1)"
    pair.run(loop(body.format("")) + "expected = torch.rand(1)")
    pair.run(loop(body.format("rank and")) + "assert torch.rand(1) == expected")


def test_totals_that_differ_between_ranks_are_named_once(pair):
    body = f"{STEP}; whole += loss.item(); running += loss.item() * len(x); steps += 1"
    said = pair.run(loop(body, before="whole = running = steps = 0"))[0].stderr
    assert said.count("different values of running, because") == 1
    assert not pair.run(loop(f"{STEP}; whole += loss.item()", before="whole = 0"))[0].stderr


def test_so_are_lists_and_meters_but_not_a_sum_over_the_whole_dataset(pair):
    before = "class Meter: sum = 0\nmeter, early, late, seen, total = Meter(), [], [], [], 0"
    body = f"early.append(loss.item()); {STEP}; late.append(loss.item()); seen.append(y); "
    body += "meter.sum += len(x); total += loss.item()"
    said = pair.run(loop(body, before, after="total / len(loader.dataset)"))[0].stderr
    names = said.partition("values of ")[2].partition(", because")[0]
    assert sorted(names.split(" and ")) == ["early", "meter", "seen"]


def test_a_break_on_a_ranks_own_total_is_explained_and_the_advice_works(pair):
    body = f"{STEP}; seen += len(x); loader.log(one=1)"
    with pytest.raises(CellError, match=r"rank 0 is past its last pass.*loader.mean"):
        pair.run(loop(body, "seen = 0", "if seen > 20: break"))
    pair.run(loop(body, "seen = 0", "if loader.mean('one') > 0.5: break"))
    assert pair.pull("loader.step") == [5, 5]


def test_a_shape_error_with_the_batch_size_says_that_batches_are_shared(pair):
    result = pair.run(loop("x[:, :3].reshape(8, 3)"), check=False)
    assert any("only its share of each batch of 8 rows" in rank.stderr for rank in result.ranks)


def test_a_typo_after_the_batches_can_be_corrected_and_the_advised_mean_is_the_epochs(pair):
    start, _, epochs = loop(after="{}").partition("for epoch")
    epochs = f"for epoch{epochs}"
    report = epochs.replace("{}", "printed.append(loader.mean('loss'))")
    pair.run(f"{start}printed = []\n{report}expected = printed")
    assert not pair.run(start + epochs.replace("{}", "epohc"), check=False).ok
    assert 'loader.mean("loss")' in pair.run(f"printed = []\n{report}")[0].stdout
    pair.run("torch.testing.assert_close(printed, expected, atol=1e-5, rtol=0)")


def test_a_cell_whose_totals_differ_may_end_by_destroying_its_group(pair):
    cell = loop(f"{STEP}; seen += len(x)", "seen = 0") + "dist.destroy_process_group()"
    assert "different values of seen" in pair.run(cell)[0].stderr


def test_a_share_that_was_taken_in_an_earlier_cell_is_not_trained_on(pair):
    pair.run(loop().partition("for epoch")[0] + "items = next(iter(loader))")
    step = "F.cross_entropy(model(items['x']), items['y']).backward(); optimizer.step()"
    with pytest.raises(CellError, match=r"next\(iter\(loader.original\)\)"):
        pair.run(step)
    pair.run(f"optimizer.zero_grad(); items = next(iter(loader.original)); {step}")
    torch.testing.assert_close(*pair.pull("model.last.bias"))


def test_a_loop_over_the_original_loader_may_follow(pair):
    again = "for items in loader.original: model(items['x']).mean().backward(); optimizer.step()"
    pair.run(loop() + again)
    assert pair.pull("loader.step") == [10, 10]


def test_an_iterator_from_an_earlier_cell_is_refused_and_does_not_just_end(pair):
    pair.run(loop() + "batches = iter(loader); next(batches)")
    with pytest.raises(CellError, match="Make a new one"):
        pair.run("next(batches)")


def test_a_large_batch_is_never_cut_down_to_one_row(pair):
    body = "F.binary_cross_entropy(model(x)[:, :1].sigmoid().squeeze(), y.clamp(max=1).float())"
    cell = loop(f"{body}.backward(); optimizer.step()").replace("data, 8", "data, 19")
    pair.run(cell)
    assert pair.pull("loader.step") == [6, 6]


def test_record_accepts_a_mean_of_the_ranks_losses(pair):
    pair.run(loop("loss = loss.sqrt(); loader.record(loss); loss.backward(); optimizer.step()"))
    first, second = pair.pull("loader.loss, model.last.bias")
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("sync", ["exact", "local"])
def test_the_history_has_each_steps_whole_loss_and_logs_on_every_rank(pair, sync):
    body = f"{STEP}; loader.log(first=x[:, 0].mean())\n        if rank: loader.log(own=rank)"
    pair.run(loop(body, options=f"sync={sync!r}"))
    first, second = pair.pull("loader.history")
    assert first == second and [(h["step"], h["epoch"]) for h in first[4:6]] == [(5, 0), (6, 1)]
    means = pair.pull("data.x[:, 0].view(5, 8).mean(1).tolist()", rank=0)
    assert [h["first"] for h in first] == pytest.approx(means * 2, abs=1e-6)
    assert all(h["own"] == 1 and 0.5 < h["loss"] < 2 for h in first)


@pytest.mark.parametrize("sync", ["exact", "local"])
def test_an_epochs_mean_is_over_its_rows_though_the_last_batch_is_short(pair, sync):
    body = f"{STEP}; loader.log(first=x[:, 0].mean() + epoch)"
    pair.run(loop(body, "data = Rows(35)", options=f"sync={sync!r}"))
    pair.run("assert abs(loader.mean('first') - 1 - data.x[:, 0].mean()) < 1e-6")
    with pytest.raises(CellError, match="has no 'frist'"):
        pair.run("loader.mean('frist')")


def test_a_codebook_follows_the_first_rank_in_every_batch_and_is_not_averaged(pair):
    before = "model.register_buffer('codes', torch.zeros(8)); seen, own = [], torch.zeros(8)"
    body = "seen.append(model.codes.clone()); model.codes.lerp_(x[0], 0.5); "
    body += f"own.lerp_(x[0], 0.5); {STEP}"
    pair.run(loop(body, before))
    first, second = pair.pull("[*seen, model.codes]")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first[-1].equal(pair.pull("own", rank=0))


def test_in_local_mode_islice_ends_equal_and_an_evaluation_changes_nothing(pair):
    pair.run("""
from itertools import islice
run = train(epochs=0, rows=640, sync="local")
for items in islice(run.loader, 30):
    run.optimizer.zero_grad(); run.model(items["x"]).mean().backward(); run.optimizer.step()
before = weights(run)
with torch.no_grad(): sizes = {len(items["x"]) for items in run.loader}
for items in run.loader: pass
assert sizes == {16} and weights(run).equal(before)
""")
    assert pair.pull("before", rank=0).equal(pair.pull("before", rank=1))


def test_a_step_is_counted_once_through_a_subclass_and_not_at_all_on_an_overflow(pair):
    before = """
class Wrapped(torch.optim.Adam):
    def step(self): return super().step()
torch.optim.Adam(model.parameters()); optimizer = Wrapped(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu", enabled=rank == 0)
"""
    body = "scaler.scale(loss / (loader.batch != 2)).backward(); "
    body += "scaler.step(optimizer); scaler.update()"
    pair.run(loop(body, before))
    assert pair.pull("loader.step, bool(model.last.bias.isfinite().all())") == [(8, True)] * 2


def test_trained_weights_win_module_by_module(pair):
    pair.run("run = train(); body = run.model; trained = weights(run)")
    pair.run("run.model = body = Net()", ranks=0)
    pair.run("""
torch.manual_seed(rank); model = nn.Sequential(body, nn.Linear(3, 1))
prepare(model, torch.optim.SGD(model.parameters(), 0.1), run.loader.original)
assert weights(run).equal(trained)
""")
    assert pair.pull("model[1].weight", rank=0).equal(pair.pull("model[1].weight", rank=1))


SCRIPT = """
import os
from tests.train.programs import *
assert_like_one_machine(run := train(max_rows=[None, 3][rank := int(os.environ["RANK"])]))
print(f"rows {len(run.batches[0])}", flush=True)
for items in run.loader:
    run.model(items["x"]).mean().backward(); run.optimizer.step()
    if rank: os._exit(0)
    break
"""


@pytest.mark.slow
def test_a_launched_script_trains_together_and_fails_if_a_peer_dies_at_its_break():
    argv = [sys.executable, "-m", "nbdist", "run", "--standalone", "--nproc-per-node=2"]
    argv += ["--local-addr=127.0.0.1", "--no-python", sys.executable, "-c", SCRIPT]
    done = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "rows 13" in done.stdout and "rows 3" in done.stdout, done.stderr
    assert done.returncode and "RuntimeError" in done.stderr
