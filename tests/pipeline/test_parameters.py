"""Code that walks over all of a split model's parameters, and so meets other ranks'."""

import pytest

HELPERS = """
import copy
from tests.pipeline.stacks import *

X = torch.arange(24.0).sin().view(-1, 4)

def gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]

def same_weights(model, one):
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert ours.is_meta or torch.allclose(ours, theirs, atol=1e-5)
"""


@pytest.fixture
def walks(three):
    three.run(HELPERS)
    return three


def test_what_combines_all_weights_or_gradients_is_refused_and_the_advice_works(walks):
    walks.run("""
        model, one = twins(Stack)
        for each in model, one:
            each(X).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
        grads = gradients(model)
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        for call in (
            lambda: sum(each.norm().item() ** 2 for each in grads),
            lambda: f"{norm:.2f}",
            lambda: norm > 1,
            lambda: nn.utils.get_total_norm(grads),
            lambda: [each.div_(norm) for each in grads],
            lambda: (model(X).sum() + sum(p.square().sum() for p in model.parameters())).backward(),
            lambda: {name: value.cpu() for name, value in model.state_dict().items()},
        ):
            with pytest.raises(UsageError, match="another rank holds"):
                bool(call())
        assert "another rank" in f"{norm}"
        same_grads(model, one)

        expected = torch.stack([each.norm() for each in gradients(one)]).norm()
        assert_close(clip_grad_norm_(model.parameters(), float("inf")), expected)
        penalties = []
        for each in model, one:
            each.zero_grad()
            assert not gradients(each)
            penalties.append(sum(p.square().sum() for p in each.parameters() if not p.is_meta))
            (each(X).sum() + penalties[-1]).backward()
        same_grads(model, one)
        dist.all_reduce(total := penalties[0].detach())
        assert_close(total, penalties[1])
    """)


def test_adapters_and_layers_that_are_added_later_are_refused_alike(walks):
    walks.run("""
        (model,) = lora(both("llama")[0])
        with pytest.raises(UsageError, match="another rank holds"):
            sum(p.square().sum() for p in model.parameters() if p.requires_grad).item()

        model, _ = twins(Stack)
        model.requires_grad_(False).leave = nn.Linear(16, 2)
        model(X).sum().backward()
        assert model.leave.weight.is_meta == (rank != model.placement.leader)
        assert len(gradients(model)) == 2
    """)


def test_what_treats_each_weight_by_itself_gives_one_machines_weights(walks):
    walks.run("""
        def edit(model):
            init = nn.init
            for start in init.xavier_normal_, init.trunc_normal_, init.orthogonal_:
                model.apply(lambda m: isinstance(m, nn.Linear) and start(m.weight))
                yield
            model.apply(lambda m: isinstance(m, nn.Linear) and m.reset_parameters())
            for p in model.parameters():
                p.data += 0.01 * torch.randn_like(p)
                p.data[p.abs() < 0.05] = 0
            yield
            for name, p in model.named_parameters():
                p.requires_grad = not name.startswith("blocks.3")
            average = copy.deepcopy(model.state_dict())
            model(X).sum().backward()
            with torch.no_grad():
                for p in filter(lambda p: p.requires_grad, model.parameters()):
                    p -= 0.01 * p.grad
            for name, value in model.state_dict().items():
                average[name].lerp_(value, 0.3)
            model.load_state_dict(average)
            yield

        model, one = twins(Stack)
        ours, theirs = edit(model), edit(one)
        for seed in range(5):
            for steps in ours, theirs:
                torch.manual_seed(seed)
                next(steps)
            same_weights(model, one)
        same_grads(model, one)
    """)


def test_an_optimizer_is_saved_whole_or_not_at_all(walks):
    walks.run("""
        model, one = twins(Stack)
        for _ in range(2):  # the second time from the file
            optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (model, one)]
            for each, optimizer in zip((model, one), optimizers):
                if Path("../rank 0/adam.pt").exists():
                    optimizer.load_state_dict(torch.load("../rank 0/adam.pt"))
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
                each(X).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            with pytest.raises(UsageError, match=r"save\\(optimizer, path"):
                torch.save(optimizers[0].state_dict(), "part.pt")
            save(optimizers[0], "adam.pt")
            saved, expected = torch.load("../rank 0/adam.pt"), optimizers[1].state_dict()
            assert_close(saved.pop("state"), expected.pop("state"), atol=1e-4, rtol=1e-4)
            assert saved == expected
        same_weights(model, one)
    """)


def test_an_optimizer_of_ones_own_is_right_unless_it_sums_over_all_weights(walks):
    walks.run("""
        class Scaled(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, size):
                weights = [p for p in self.param_groups[0]["params"] if p.grad is not None]
                for p in weights:
                    p -= p.grad / size(p, weights)

        model, one = twins(Stack)
        for each in one, model:
            each(X).sum().backward()
            (optimizer := Scaled(each.parameters(), {})).step(lambda p, _: p.grad.norm())
        same_weights(model, one)
        with pytest.raises(UsageError, match="another rank holds"):
            optimizer.step(lambda _, weights: sum(p.grad.norm() for p in weights))
    """)
