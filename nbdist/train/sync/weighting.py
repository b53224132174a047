"""Works out what each rank's part of each term of a loss counts for in the whole batch's loss.

Every rank runs this on the same gathered values, and so comes to the same answer.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import chain, combinations
from typing import NamedTuple

from nbdist.errors import UsageError
from nbdist.train.data.shares import Share
from nbdist.train.sync.terms import Factor, Form, Term

ByRank = dict[int, float]
"""A number for each rank that has a term."""

_NOT_ADDITIVE = (
    "This loss is not a sum or a mean over rows, because of its {}. Ranks that each hold a part of "
    "the batch cannot compute it. Take the mean over the rows last. Or, to train on the mean of "
    "the ranks' losses, which is not one machine's result, call  loader.record(loss)  before "
    "backward."
)
_NORMALISED = (
    "This loss has weights that were divided by their own sum or mean, which on each rank covers "
    "only its rows. Leave the weights as they are, and divide last, as in  (losses * w).sum() / "
    "w.sum()."
)
_UNKNOWN_VALUES = (
    "This loss has terms with different divisors, and its graph does not hold their values. Call "
    " loader.record(term)  for each of them before backward, and then  loader.record(loss)."
)
_KEEP_UNEQUAL = "use a batch size that the ranks cannot share equally"
AMBIGUOUS = (
    "The loss is multiplied or divided by a number that equals each rank's rows, so prepare cannot "
    "tell whether it counts the rows. Raise max_rows by one on some rank, if that keeps the shares "
    f"equal, or {_KEEP_UNEQUAL}."
)
_WRONG_GUESS = (
    "A part of this loss first came in a batch that the ranks shared equally, which cannot show "
    "which of its numbers count the rows. This batch shows that it was weighed wrongly then. Train "
    f"again, and {_KEEP_UNEQUAL}."
)
_MISREAD = (
    "The loss is divided by a number that was the same on every rank, and so was taken for a "
    "constant, but it is a count. Divide by the tensor, with no .item(), and train again."
)


class Weighted(NamedTuple):
    value: float
    """The whole batch's."""
    weights: list[list[float]]
    """For each rank and each of its terms, what to multiply the term's gradient by."""
    in_doubt: bool
    """Whether a last divisor was taken for the rows, though it may be that of accumulation."""


class Weighting:
    """Remembers which numbers in a loss grow with the rows, as equal shares cannot show that."""

    def __init__(self) -> None:
        self._in_doubt = False
        self._grows: dict[Hashable, bool] = {}
        self._rows: Mapping[int, int] = {}
        self._loaded: Mapping[int, int] = {}
        self._divisor: float | None = None
        self._guessed = False
        self._guesses: dict[Hashable, tuple[Weighted, Callable[[], Weighted]]] = {}
        """For each loss, an answer that rested on a guess, and the call that works it out again."""

    @property
    def has_guesses(self) -> bool:
        """Whether an answer waits for unequal shares to confirm it."""
        return bool(self._guesses)

    def weigh(
        self,
        key: Hashable,
        forms: Sequence[Form],
        shares: Sequence[Share],
        lenient: bool,
        divisor: float | None = None,
    ) -> Weighted:
        """`key` tells one loss of a loop from another. `lenient` permits a mean of the ranks'.

        `divisor` is a count that is the whole batch's already.
        """
        weigh = partial(self._weigh, key, forms, shares, lenient, divisor)
        weighted = weigh()
        if self._guessed:
            self._guesses.setdefault(key, (weighted, weigh))
        elif key in self._guesses:
            guess, again = self._guesses[key]
            pairs = zip(chain(*guess.weights), chain(*again().weights), strict=True)
            if not self._guessed:
                del self._guesses[key]
            if any(abs(guessed - known) > 1e-6 for guessed, known in pairs):
                raise UsageError(_WRONG_GUESS)
        return weighted

    def _weigh(
        self,
        key: Hashable,
        forms: Sequence[Form],
        shares: Sequence[Share],
        lenient: bool,
        divisor: float | None,
    ) -> Weighted:
        self._divisor, self._guessed = divisor, False
        self._rows = {rank: share.rows for rank, share in enumerate(shares) if share.rows}
        self._loaded = dict(enumerate(share.loaded for share in shares))
        weights = [[0.0] * len(form.terms) for form in forms]
        empty = self._in_doubt = False
        for name, places in self._aligned(key, forms).items():
            terms = {rank: forms[rank].terms[own[0]] for rank, own in places.items()}
            per_row = max(map(len, places.values())) > 1 or name[1] < 0
            if not lenient and self._is_normalised((key, name, "weights"), terms):
                raise UsageError(_NORMALISED)
            if (found := self._weigh_term((key, name), terms, forms, per_row)) is None:
                if not lenient:
                    raise UsageError(_NOT_ADDITIVE.format(_operation(terms)))
                found = self._by_rows(terms)
            empty |= not any(found.values()) and any(rank in self._rows for rank in terms)
            for rank, own in places.items():
                for place in own:
                    weights[rank][place] = found.get(rank, 0.0)
        undefined = empty and any(math.isnan(forms[rank].value) for rank in self._rows)
        value = math.nan if undefined else self._value(forms, weights)
        if value is None and not lenient:
            raise UsageError(_UNKNOWN_VALUES)
        if value is None:
            value = sum(
                forms[rank].value * part for rank, part in self._by_rows(self._rows).items()
            )
        return Weighted(value, weights, self._in_doubt)

    def _aligned(
        self, key: Hashable, forms: Sequence[Form]
    ) -> dict[tuple[str, int], dict[int, list[int]]]:
        """Each term's places in the ranks' forms. A loop over rows makes one term for each."""
        counts = [Counter(term.name for term in form.terms) for form in forms]
        aligned: dict[tuple[str, int], dict[int, list[int]]] = {}
        for name in dict.fromkeys(name for count in counts for name in count):
            own = {rank: count[name] for rank, count in enumerate(counts)}
            guess = min(own.values()) > 3 and own == self._loaded
            per_row = self._grows_with_rows((key, name), own, guess)
            for rank, form in enumerate(forms):
                places = (place for place, term in enumerate(form.terms) if term.name == name)
                for number, place in enumerate(places):
                    slot = name, -1 if per_row else number
                    aligned.setdefault(slot, {}).setdefault(rank, []).append(place)
        return aligned

    def _weigh_term(
        self, key: Hashable, terms: Mapping[int, Term], forms: Sequence[Form], per_row: bool
    ) -> ByRank | None:
        first = next(iter(terms.values()))
        if any(term.kind == "not additive" for term in terms.values()):
            return None
        alike = len({(len(t.reductions), len(t.factors), t.kind) for t in terms.values()}) == 1
        if not alike:
            return self._by_rows(terms)
        weights, summed, counts = self._by_rows(terms), False, {}
        if per_row:
            weights, summed = dict.fromkeys(weights, 1.0), True
        elif first.kind == "data":
            level = self._level_of_rows(key, terms)
            if not first.reductions[level].linear:
                return None
            counts = {rank: term.reductions[level].size for rank, term in terms.items()}
            summed = not first.reductions[level].mean
            if summed and first.name:  # A sum with no name is one that an adapter has declared.
                summed = self._has_own_rows((key, "rows"), terms, forms)
            weights = dict.fromkeys(weights, 1.0) if summed else _parts(counts, weights)
        for place, factor in enumerate(first.factors):
            values = {rank: term.factors[place].value for rank, term in terms.items()}
            factor = factor._replace(counts=all(t.factors[place].counts for t in terms.values()))
            if factor.divides and self._is_whole_count((key, place), values):
                continue
            if not factor.divides and summed and all(0 < v < 1 for v in values.values()):
                inverses = {rank: 1 / value for rank, value in values.items()}
                if all(abs(v - round(v)) < 1e-3 for v in inverses.values()):
                    values = {rank: float(round(value)) for rank, value in inverses.items()}
                    factor = factor._replace(divides=True, value=next(iter(values.values())))
            if not factor.divides:
                sizes = counts if counts and _proportional(values, counts) else self._loaded
                if not summed and self._is_unproven((key, place), values) and factor.value > 1:
                    raise UsageError(AMBIGUOUS)
                if self._grows_with_rows((key, place), values, False, sizes):
                    parts, summed = _parts(values, weights), True
                    weights = {r: w / parts[r] if w else 0.0 for r, w in weights.items()}
            elif self._is_count((key, place), factor, values, first.shape, summed, per_row):
                outermost = place == len(first.factors) - 1
                self._in_doubt |= outermost and self._is_unproven((key, place), values)
                # `count.clamp(min=1)` stands for none where nothing was counted.
                values |= {r: 0 for r in values if values[r] == 1 and forms[r].value == 0}
                parts, summed = _parts(values, weights), False
                weights = {rank: weight * parts[rank] for rank, weight in weights.items()}
            elif not summed and len(set(values.values())) > 1:  # a mean, as of a mask
                weights = _parts({rank: w * values[rank] for rank, w in weights.items()}, weights)
        return weights

    def _has_own_rows(
        self, key: Hashable, terms: Mapping[int, Term], forms: Sequence[Form]
    ) -> bool:
        """False for a sum over rows that every rank has, as a second, plain loader gives them."""
        values = {rank: _value_of(term, forms[rank]) for rank, term in terms.items()}
        if len({self._loaded[rank] for rank in terms}) > 1:
            first = next(iter(values.values()))
            alike = len({(term.shape, term.reductions) for term in terms.values()}) == 1
            if not (alike and all(math.isclose(v, first, rel_tol=1e-4) for v in values.values())):
                self._grows[key] = True
            elif first:
                self._grows.setdefault(key, False)
        return self._known_or(key, values, True)

    def _is_normalised(self, key: Hashable, terms: Mapping[int, Term]) -> bool:
        """Whether each rank has a weight for each of its rows, and has normalised them alone."""
        sizes = {rank: term.normalised for rank, term in terms.items()}
        return min(sizes.values()) > 0 and self._grows_with_rows(key, sizes, False)

    def _is_unproven(self, key: Hashable, values: ByRank) -> bool:
        """Whether a number equals the rows, on ranks whose shares have always been equal."""
        equal = len(set(self._loaded.values())) == 1
        return equal and key not in self._grows and values == self._loaded

    def _is_whole_count(self, key: Hashable, values: ByRank) -> bool:
        """Whether a divisor is the whole batch's count, or a multiple, as in label smoothing."""
        if not self._divisor or self._grows.get(key) or len(set(values.values())) > 1:
            return False
        times = next(iter(values.values())) / self._divisor
        return times >= 1 and math.isclose(times, round(times), rel_tol=1e-6)

    def _level_of_rows(self, key: Hashable, terms: Mapping[int, Term]) -> int:
        """Which of a term's nested reductions is the one over the rows."""
        levels = range(len(next(iter(terms.values())).reductions))
        if len(levels) == 1:
            return 0
        sizes = [{r: term.reductions[level].size for r, term in terms.items()} for level in levels]
        grow = [
            self._grows_with_rows((key, "level", level), own, own == self._loaded)
            for level, own in enumerate(sizes)
        ]
        return grow.index(True) if any(grow) else 0

    def _is_count(
        self,
        key: Hashable,
        factor: Factor,
        values: ByRank,
        shape: tuple[int, ...],
        summed: bool,
        per_row: bool,
    ) -> bool:
        """Whether a divisor is one that the ranks' parts add up to."""
        if not summed:
            return self._grows_with_rows(key, values, False)
        if len(set(values.values())) > 1:
            if self._grows.get(key) is False:
                raise UsageError(_MISREAD)
            self._grows[key] = True
        elif not factor.counts and len({self._loaded[rank] for rank in values}) > 1:
            self._grows.setdefault(key, False)
        rows = self._loaded[next(iter(values))]
        sizes = {float(math.prod(c)) for n in range(len(shape)) for c in combinations(shape, n + 1)}
        guess = factor.value == rows or (factor.value % rows == 0 and factor.value in sizes)
        guess = factor.counts or (guess and not (per_row and factor.value != rows))
        return self._known_or(key, values, guess)

    def _grows_with_rows(
        self,
        key: Hashable,
        values: Mapping[int, float],
        guess: bool,
        sizes: Mapping[int, float] | None = None,
    ) -> bool:
        sizes = sizes or self._loaded
        if len({sizes[rank] for rank in values}) > 1:
            self._grows[key] = _proportional(values, sizes)
        return self._known_or(key, values, guess)

    def _known_or(self, key: Hashable, values: Mapping[int, float], guess: bool) -> bool:
        self._guessed |= key not in self._grows and len(values) > 1
        return self._grows.get(key, guess)

    def _by_rows(self, ranks: Mapping[int, object]) -> ByRank:
        return _parts(self._rows, {rank: 1.0 for rank in ranks if rank in self._rows})

    def _value(self, forms: Sequence[Form], weights: list[list[float]]) -> float | None:
        """The whole batch's loss, or None if terms of unknown values count differently."""
        total, rest, rest_weights, penalised = 0.0, {}, {}, False
        for rank, share in self._by_rows(self._rows).items():
            pairs = list(zip(forms[rank].terms, weights[rank], strict=True))
            known = [(term.value, weight) for term, weight in pairs if term.value is not None]
            total += sum(value * weight for value, weight in known if weight)
            rest[rank] = forms[rank].value - sum(value for value, _ in known)
            unknown = [(term.kind, weight) for term, weight in pairs if term.value is None]
            if unknown and any(math.isnan(value) and not weight for value, weight in known):
                return None  # A mean of nothing has hidden what the other terms add up to.
            own = [weight for kind, weight in unknown if kind != "weights"]
            penalised |= bool(own) and len(own) < len(unknown)
            own = own or [weight for _, weight in unknown]
            if not all(math.isclose(weight, own[0], rel_tol=1e-6) for weight in own):
                return None
            rest_weights[rank] = own[0] if own else share if math.isfinite(rest[rank]) else 0.0
        # A penalty is the same on every rank, so any weights that add up to one will do for it.
        if penalised and not math.isclose(sum(rest_weights.values()), 1, rel_tol=1e-6):
            return None
        return total + sum(rest[rank] * weight for rank, weight in rest_weights.items() if weight)


def _value_of(term: Term, form: Form) -> float:
    """A term's value, or else the sum of all that are not known."""
    rest = form.value - sum(each.value or 0.0 for each in form.terms)
    return rest if term.value is None else term.value


def _parts(values: Mapping[int, float], among: ByRank) -> ByRank:
    """Each value over their sum, for the ranks in `among`."""
    total = sum(values[rank] for rank in among)
    return {rank: values[rank] / total if total else 0.0 for rank in among}


def _proportional(values: Mapping[int, float], sizes: Mapping[int, float]) -> bool:
    ratios = [value / sizes[rank] for rank, value in values.items() if sizes[rank]]
    return bool(ratios) and all(r > 0 and math.isclose(r, ratios[0], rel_tol=1e-6) for r in ratios)


def _operation(terms: Mapping[int, Term]) -> str:
    term = next(iter(terms.values()))
    return "statistics over the batch" if term.kind == "data" else f"last {term.name.lower()}"
