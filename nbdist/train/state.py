"""The objects that are registered with a run: its models, its optimizers, and what it keeps."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.pipeline.gradients import parameters_of
from nbdist.train.kept import Copies, Kept
from nbdist.train.optimizers import Settings, TrackedOptimizer

_TRAINED = "_nbdist_trained"
"""An attribute of each module, so that it follows the module into other models and into copies."""


class Trained(NamedTuple):
    """How far a module has been trained, through all the times that it was prepared."""

    steps: int = 0
    run: str = ""
    """The id of the run that made the last of them."""


class Unstepped(NamedTuple):
    """Copies of an optimizer's weights and moments."""

    weights: dict[str, Tensor]
    moments: dict[int, dict[str, Any]]


class Snapshot(NamedTuple):
    """The state that changes between steps too. Weights and moments change only in a step."""

    settings: dict[str, Settings]
    kept: Copies
    gradients: dict[str, Tensor]
    """The gradients that await a step, without a GradScaler's factor."""
    unstepped: Mapping[str, Unstepped] = {}
    """What the optimizers that have stepped since then had. They become the live ones again."""


class RunState:
    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], keep: Sequence[Any]
    ) -> None:
        self.models, self.given, self.kept = models, optimizers, Kept(keep)
        self.optimizers = {str(i): TrackedOptimizer(each) for i, each in enumerate(optimizers)}
        """The given ones by their places, and any other that has stepped by a name."""
        self.gradient_scale = 1.0
        """The GradScaler's factor that the live gradients carry."""
        self._absent_settings: dict[str, Settings] = {}
        self._absent_moments: dict[str, Any] = {}
        """What was saved of optimizers that were not given, and have not yet stepped here."""
        self.parameters: dict[str, Tensor] = {}
        """The models', and any others that a given optimizer steps, such as a temperature."""
        self.refresh()

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def refresh(self) -> None:
        """List the parameters again, since the user may have added some."""
        names: dict[Tensor, str] = {}
        for place, model in enumerate(self.models):
            for name, parameter in model.named_parameters():
                names.setdefault(parameter, _prefix(place) + name)
        others = dict.fromkeys(
            p for each in self.given for p in parameters_of(each) if p not in names
        )
        self.names = names | {p: f"<optimizer>.{place}" for place, p in enumerate(others)}
        self.optimized = sum(len(parameters_of(each)) for each in self.given)
        """How many tensors the given optimizers had at this listing."""
        self.parameters = {name: parameter for parameter, name in self.names.items()}
        if self.kept.items:
            self.kept.leave_alone(self.tensors().values())

    def by_model(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        groups: dict[str, list[Tensor]] = {}
        for parameter in parameters:
            groups.setdefault(self.names[parameter].rpartition(">")[0], []).append(parameter)
        return list(groups.values())

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors, under the names of the first model's state_dict."""
        return {
            _prefix(place) + name: value
            for place, model in enumerate(self.models)
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        } | self.parameters

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that a state_dict has. The others are caches, and may differ in shape."""
        named = self.tensors().items()
        return {n: t for n, t in named if t not in self.names and not isinstance(t, nn.Parameter)}

    def describe(self) -> dict[str, str]:
        """What two ranks, or a run and its checkpoint, must have in common."""
        described = {name: str(list(tensor.shape)) for name, tensor in self.tensors().items()}
        for place, optimizer in enumerate(self.given):
            sizes = [len(group["params"]) for group in optimizer.param_groups]
            kind = type(optimizer).__name__
            described[f"{_prefix(place)}the optimizer"] = f"{kind}, of {sizes} tensors"
        return described

    def track(self, optimizer: Optimizer) -> str:
        """Register an optimizer as it steps, give it what was saved of it, and return its key."""
        for key, each in self.optimizers.items():
            if each.optimizer is optimizer:
                return key
        names = " ".join(self.names.get(parameter, "") for parameter in parameters_of(optimizer))
        key = f"{type(optimizer).__name__} {zlib.crc32(names.encode()):08x}"
        first_of_its_kind = key not in self.optimizers
        tracked = self.optimizers[key] = TrackedOptimizer(optimizer)
        if first_of_its_kind:  # A loop may make one in each batch, and the search is slow.
            tracked.find_schedulers()
        if key in self._absent_moments:
            tracked.load_moments(self._absent_moments.pop(key))
        if key in self._absent_settings:
            tracked.load_settings(self._absent_settings.pop(key))
        return key

    def find_schedulers(self) -> bool:
        found = [each.find_schedulers() for each in self.optimizers.values()]
        return any(found)

    def rates(self) -> dict[str, list[float]]:
        return {
            key: [float(group.get("lr") or 0.0) for group in each.optimizer.param_groups]
            for key, each in self.optimizers.items()
        }

    def settings(self) -> dict[str, Settings]:
        return self._absent_settings | {k: v.settings() for k, v in self.optimizers.items()}

    def before_step(self, key: str) -> Unstepped:
        tracked = self.optimizers[key]
        trained = (p for p in parameters_of(tracked.optimizer) if p.requires_grad)
        return Unstepped(
            {self.names[p]: p.detach().clone() for p in trained if p in self.names},
            {
                place: {k: v.clone() if isinstance(v, Tensor) else v for k, v in moments.items()}
                for place, moments in tracked.moments().items()
            },
        )

    def snapshot(self, gradients: bool = False) -> Snapshot:
        named = self.parameters.items() if gradients else ()
        unscaled = {
            n: p.grad.detach() / self.gradient_scale for n, p in named if p.grad is not None
        }
        return Snapshot(self.settings(), self.kept.snapshot(), unscaled)

    def restore(self, snapshot: Snapshot) -> None:
        self._absent_settings = {}
        for key, settings in snapshot.settings.items():
            if key in self.optimizers:
                self.optimizers[key].load_settings(settings)
            else:
                self._absent_settings[key] = settings
        self.kept.restore(snapshot.kept)
        for key, (weights, moments) in snapshot.unstepped.items():
            self.load_tensors(weights)
            self.optimizers[key].load_moments(moments)
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if name in snapshot.gradients:
                gradient = torch.empty_like(parameter).copy_(snapshot.gradients[name])
                parameter.grad = gradient.mul_(self.gradient_scale)

    def dump(self, snapshot: Snapshot, moments: bool = True) -> dict[str, Any]:
        """Its tensors are the live ones. The largest come first, where every rank has them."""
        tensors, own = self.tensors(), {k: v.moments() for k, v in self.optimizers.items()}
        for key, unstepped in snapshot.unstepped.items():
            tensors, own[key] = tensors | unstepped.weights, unstepped.moments
        return {
            "model": tensors,
            "optimizers": self._absent_moments | (own if moments else {}),
            "settings": snapshot.settings,
            "kept": (self.kept.names, self.kept.complete(snapshot.kept, copy_tensors=False)),
            "gradients": snapshot.gradients,
        }

    def load(self, content: Mapping[str, Any]) -> Snapshot:
        snapshot = Snapshot(
            content["settings"], self.kept.match(*content["kept"]), content["gradients"]
        )
        self.restore(snapshot)
        self.load_tensors(content["model"])
        for key, moments in content["optimizers"].items():
            if key in self.optimizers:
                self.optimizers[key].load_moments(moments)
            else:
                self._absent_moments[key] = moments
        return snapshot

    @torch.no_grad()
    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors().items():
            if name in tensors and tensors[name] is not tensor:
                tensor.copy_(tensors[name])

    def trained(self) -> dict[str, Trained]:
        """For each module that has tensors of its own, by the prefix of their names."""
        return {name: Trained(*vars(m).get(_TRAINED, ())) for name, m in self._owners().items()}

    def set_trained(self, trained: Mapping[str, Trained]) -> None:
        for name, module in self._owners().items():
            vars(module)[_TRAINED] = tuple(trained[name])

    def _owners(self) -> dict[str, nn.Module]:
        return {
            f"{_prefix(place)}{name}{'.' * bool(name)}": module
            for place, model in enumerate(self.models)
            for name, module in model.named_modules(remove_duplicate=False)
            if [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        }


def owner_of(tensor: str) -> str:
    """The key in `RunState.trained` of the module that has the tensor of this name."""
    return tensor[: max(tensor.rfind("."), tensor.rfind(">")) + 1]


def first_difference(mine: Mapping[str, str], theirs: Mapping[str, str]) -> tuple[str, str, str]:
    name = next(name for name in (*mine, *theirs) if mine.get(name) != theirs.get(name))
    return name, mine.get(name, "missing"), theirs.get(name, "missing")


def _prefix(place: int) -> str:
    return f"<{place}>" if place else ""
