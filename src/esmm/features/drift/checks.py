"""Finds the columns of a sample that differ from training by more than chance and time explain."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.errors import excerpt
from esmm.features.drift.numbers import LEAST_DRAWS, Change, NumberCheck
from esmm.features.drift.profile import VARIETY_ROWS, Profile
from esmm.features.drift.sample import Sample
from esmm.features.encoder import HIGH_CARDINALITY, UNKNOWN, Encoder, Field
from esmm.impressions.side_tables import SideTable
from esmm.kinds import kind_of

LEAST_ROWS = 100  # for a share of unseen or missing values
LEAST_RISE, LEAST_ODDS_RATIO, SEVERE_RISE = 0.1, 3, 0.4  # of that share
MOST_UNSEEN = 0.9  # in a column that always meets new ids
LEAST_SURPRISE = 12  # minus the log of the chance of the sample, had nothing changed
MANY_IDS = 20  # among `VARIETY_ROWS` rows: a column of users, items or the like
STUCK, MOST_USUAL_SHARE = 0.995, 0.8  # one value's share now, and in training

Floats = NDArray[np.float64]


class Origin(NamedTuple):
    """Where a sample's rows came from."""

    # Whether they are too many for one request, in which a column may well have one value.
    is_log: bool
    calls: float = np.inf  # how many calls of a loop they came from; each may be one request


class DriftCheck:
    def __init__(
        self,
        encoder: Encoder,
        sides: Sequence[SideTable],
        usual_unusable_shares: Sequence[float],
        profiles: Sequence[Profile],
        medians: Mapping[str, float],
    ) -> None:
        """The usual unseen or missing shares are those at validation, in the sample's order."""
        self.encoder, self.sides, fields = encoder, sides, encoder.fields
        self.roles = [field.role for field in fields] + [scale.role for scale in encoder.scales]
        self.names, self.kinds = [role.name for role in self.roles], list(map(kind_of, self.roles))
        self._name_array = np.array(self.names, object)
        self.usual, self.profiles = np.array(usual_unusable_shares), profiles
        many_valued = {field.role.name for field in fields if field.size > HIGH_CARDINALITY}
        labels = [label for block in encoder.numeric_blocks for label in block.labels]
        self.numbers = {
            column: NumberCheck(
                scale,
                label,
                profiles[column],
                medians.get(label),
                may_be_id=scale.role.name in many_valued,
            )
            for column, (scale, label) in enumerate(
                zip(encoder.scales, labels, strict=True), len(fields)
            )
        }
        self.variety = np.array([profile.variety for profile in self.profiles])
        are_ids = [not _is_quantity(field) or field.role.name in many_valued for field in fields]
        self.has_many_ids = (self.variety >= MANY_IDS) & (are_ids + [False] * len(self.numbers))
        # All rows of one hour may share such a column's value, whatever their number.
        follows_time = [p.follows_time for p in self.profiles]
        self.is_timed = np.array(follows_time) | [kind.is_time for kind in self.kinds]
        # Above these shares, a column's values are too often missing, or unseen or missing.
        odds = LEAST_ODDS_RATIO * self.usual
        self.most_missing = np.maximum(self.usual + LEAST_RISE, odds / (odds + 1 - self.usual))
        self.most_unusable = self.most_missing.copy()
        for column, field in enumerate(fields):
            self.most_unusable[column] = max(
                self.most_unusable[column], self._most_unseen(column, field)
            )

    def changes(
        self, sample: Sample, origin: Origin, columns: Iterable[int] | None = None
    ) -> dict[str, Change]:
        """Return the changes by column name. `columns` limits the check to these indices."""
        ordered = np.sort(sample[:, : len(self.names)], axis=0).T
        values = [column[: np.searchsorted(column, np.nan)] for column in ordered]
        distinct, (missing, unusable) = self._distinct(ordered), self.unusable_shares(sample)
        changes: dict[str, Change] = {}
        # The inputs of one column share these results, which take a pass over all the columns.
        draws_by_name: dict[str, float] = {}
        draws_of_filled: dict[tuple[str, bytes], float] = {}
        # A whole number is both an id and a number, and the number says more. It comes last.
        for column in range(len(self.names)) if columns is None else columns:
            if (name := self.names[column]) not in draws_by_name:
                draws_by_name[name] = min(self._draws(column, distinct, origin), len(sample))
            elif name in changes and self.roles[column].width > 1:
                continue  # one changed input is enough to report its column
            draws = draws_by_name[name]
            if len(sample) >= LEAST_ROWS and (
                change := self._unusable_change(
                    column, missing[column], unusable[column], values, draws, origin
                )
            ):
                name, change = self._blame_key(column, sample) or (name, change)
                changes[name] = change
                continue
            if 0.5 < missing[column] < 1:  # the few rows with a value may be very few users'
                rows = ~np.isnan(sample[:, column])
                if (key := (name, rows.tobytes())) not in draws_of_filled:
                    filled = np.sort(sample[rows, : len(self.names)], axis=0).T
                    draws_of_filled[key] = self._draws(column, self._distinct(filled), origin)
                draws = min(draws, draws_of_filled[key])
            if len(values[column]) and (
                change := self._value_change(
                    column, values[column], 1 - missing[column], draws, distinct[column], origin
                )
            ):
                changes[name] = change
        return changes

    def unusable_shares(self, sample: Sample) -> tuple[Floats, Floats]:
        """Return each column's share of missing values, and of unseen or missing ones."""
        singles, fields = len(self.encoder.singles), len(self.encoder.fields)
        missing = np.isnan(sample[:, : len(self.names)]).mean(axis=0)
        unusable = missing.copy()
        unusable[:singles] += (sample[:, :singles] <= UNKNOWN).mean(axis=0)
        unusable[singles:fields] += np.nansum(sample[:, singles:fields], axis=0) / len(sample)
        return missing, unusable

    def _most_unseen(self, column: int, field: Field) -> float:
        if (limit := field.kind.unseen_limit(field.aspect, field.count)) is not None:
            return limit
        if self.profiles[column].has_turnover or self.profiles[column].follows_time:
            return 1
        if self.usual[column] > (0.5 if self.profiles[column].is_measured else 0.15):
            return 1
        meets_new_ids = field.size > HIGH_CARDINALITY or self.usual[column] > 0.05
        return MOST_UNSEEN if meets_new_ids or _is_quantity(field) else 0

    def _distinct(self, ordered: Floats) -> Floats:
        """Count each column's values where they are far fewer than usual. The others get inf."""
        singles, rows = len(self.encoder.singles), ordered.shape[1]
        is_known = ~np.isnan(ordered)
        is_known[:singles] &= ordered[:singles] != UNKNOWN
        is_first = np.ones_like(is_known)
        is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        distinct, known = (is_first & is_known).sum(axis=1), is_known.sum(axis=1)
        # A rounded variety lets a column of two values count when it shows one.
        expected = self.variety.round() * np.minimum(1, known / VARIETY_ROWS)
        return np.where((distinct <= expected / 2) & (known > rows / 2), distinct, np.inf)

    def _draws(self, column: int, distinct: Floats, origin: Origin) -> float:
        """Estimate the sample's number of independent rows from the other columns.

        A thousand candidates for three users are three draws of each user column.
        """
        others = ~self.is_timed & (self._name_array != self.names[column])
        id_counts = distinct[others & self.has_many_ids]
        by_name = {self.names[other]: distinct[other] for other in np.flatnonzero(others)}
        fewest = [*sorted(by_name.values()), np.inf, np.inf, np.inf]
        if not origin.is_log:
            return float(fewest[0])
        # One or two more may have broken along with it, and must not excuse it.
        return float(min([*id_counts, fewest[1 if len(id_counts) < 2 else 2]]))

    def _unusable_change(
        self,
        column: int,
        missing: float,
        unusable: float,
        values: Sequence[Floats],
        draws: float,
        origin: Origin,
    ) -> Change | None:
        usual, name = self.usual[column], self.names[column]
        if missing <= self.most_missing[column]:
            is_one_id = column < len(self.encoder.singles) and len(np.unique(values[column])) == 1
            if unusable <= self.most_unusable[column] or self._counts_up(name, values):
                return None
            if is_one_id and values[column][0] != UNKNOWN and not origin.is_log:
                return None
        draws = min(draws, origin.calls)
        if draws < 10 or draws * _divergence(unusable, max(usual, 0.01)) < LEAST_SURPRISE:
            return None
        return Change(
            "missing" if missing > self.most_missing[column] else "unseen",
            f"Column {name!r} is unseen or missing in {unusable:.0%} of the rows, and was in "
            f"{usual:.0%} at validation. Check what writes it.",
            is_severe=bool(missing > usual + SEVERE_RISE),
        )

    def _counts_up(self, name: str, values: Sequence[Floats]) -> bool:
        """Whether a column's ids are unseen because they are whole numbers that have grown."""
        for column, check in self.numbers.items():
            later = (
                values[column][values[column] > check.high]
                if self.names[column] == name
                else values[column][:0]
            )
            if len(later) > len(values[column]) / 10:
                goes_on = check.profile.trend != 0 or later[0] <= check.clearly_above
                return bool(goes_on and check.has_moved_on(values[column], later))
        return False

    def _blame_key(self, column: int, sample: Sample) -> tuple[str, Change] | None:
        """Give one message for all of a side table's columns, if its keys are the cause."""
        side = self.roles[column].side
        if side is None or len(self.names) + side >= sample.shape[1]:
            return None
        share = np.isnan(sample[:, len(self.names) + side]).mean()
        usual = min(self.usual[[role.side == side for role in self.roles]])
        if share <= usual + LEAST_RISE:
            return None
        key = ",".join(self.sides[side].key)
        return f"side table on {key}", Change(
            "key",
            f"The key {key!r} is not in its side table in {share:.0%} of the rows, against at "
            f"most {usual:.0%} in training, so the table's columns are missing there. Give a "
            "fresher table with --join, or put its columns in the rows.",
            is_severe=False,
        )

    def _value_change(
        self,
        column: int,
        values: Floats,
        filled: float,
        draws: float,
        distinct: float,
        origin: Origin,
    ) -> Change | None:
        """Check the present values, which are the share `filled` of the rows, draws and calls."""
        draws, calls = draws * filled, origin.calls * filled
        if origin.is_log and (change := self._stuck(column, values, min(draws, calls))):
            return change
        if column not in self.numbers or (filled < 0.5 and min(draws, calls) < LEAST_DRAWS):
            return None
        return self.numbers[column].change(values, min(draws, distinct, calls * 4))

    def _stuck(self, column: int, values: Floats, draws: float) -> Change | None:
        value = values[len(values) // 2]
        share = (values == value).mean()
        if share < STUCK or draws < LEAST_DRAWS or self.is_timed[column]:
            return None
        if column in self.numbers:
            if self.numbers[column].may_follow_time or self.roles[column].numbered:
                return None
            usual, shown = self.numbers[column].share_of(value), f"{value:.6g}"
        elif (
            column < len(self.encoder.singles) and value > UNKNOWN and not self.has_many_ids[column]
        ):
            profile, vocabulary = self.profiles[column], self.encoder.singles[column].vocabulary
            is_top = profile.top_code in (value, UNKNOWN)
            usual = profile.top_share if is_top else min(profile.top_share, 1 - profile.top_share)
            draws /= 1 + is_top  # a quiet day may well see only the usual value
            shown = excerpt(vocabulary[int(value) - 1].as_py())
        else:  # one user's candidates, or one item's audience, may be any number of rows
            return None
        if usual > MOST_USUAL_SHARE or draws * _divergence(share, usual) < LEAST_SURPRISE:
            return None
        return Change(
            "stuck",
            f"Column {self.names[column]!r} has changed: it is {shown} in {share:.0%} of the rows, "
            "and it varied in training. Check what writes it.",
        )


def _is_quantity(field: Field) -> bool:
    """Whether a field's ids are quantities, whose size is checked as a numeric input."""
    return field.kind.numbers_may_be_ids and not field.role.numbered


def _divergence(share: float, usual: float) -> float:
    """Return the Kullback-Leibler divergence, which times the draws is a Chernoff exponent."""
    now, before = np.clip([[share, 1 - share], [usual, 1 - usual]], 1e-9, 1)
    return float((now * np.log(now / before)).sum())
