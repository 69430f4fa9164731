"""Which columns of a sample differ from training's by more than chance and time explain."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.errors import excerpt
from esmm.features.drift.numbers import LEAST_DRAWS, Change, NumberCheck
from esmm.features.drift.profile import VARIETY_ROWS, Profile
from esmm.features.drift.sample import Sample
from esmm.features.encoder import OPEN_ENDED, UNKNOWN, Encoder, Field
from esmm.impressions.side_tables import SideTable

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
    calls: float = np.inf  # of a loop, each of which may be one request


class DriftCheck:
    def __init__(
        self,
        encoder: Encoder,
        sides: Sequence[SideTable],
        usual_gaps: Sequence[float],
        profiles: Sequence[Profile],
        medians: Mapping[str, float],
    ) -> None:
        """A model that was stored without `usual_gaps` or `profiles` gets the other checks."""
        self.encoder, self.sides, fields = encoder, sides, encoder.fields
        self.roles = [field.role for field in fields] + [scale.role for scale in encoder.scales]
        self.names = [role.name for role in self.roles]
        self.usual = np.array(usual_gaps or [1.0] * len(self.names))
        self.has_profiles, self.profiles = bool(profiles), profiles or _assumed_profiles(encoder)
        many_valued = {field.role for field in fields if field.size > OPEN_ENDED}
        self.numbers = {
            at: NumberCheck(
                scale,
                self.profiles[at],
                medians.get(scale.role.name),
                may_be_id=scale.role in many_valued,
            )
            for at, scale in enumerate(encoder.scales, len(fields))
        }
        self.variety = np.array([profile.variety for profile in self.profiles])
        are_ids = [
            at < len(fields) and (role.kind != "whole" or role.numbered or role in many_valued)
            for at, role in enumerate(self.roles)
        ]
        self.has_many_ids = (self.variety >= MANY_IDS) & are_ids
        # All rows of one hour may share such a column's value, whatever their number.
        follows_time = [p.follows_time for p in self.profiles]
        self.is_timed = np.array(follows_time) | [r.kind in ("time", "date") for r in self.roles]
        # Above these shares, a column's values are too often missing, or unseen or missing.
        odds = LEAST_ODDS_RATIO * self.usual
        self.most_missing = np.maximum(self.usual + LEAST_RISE, odds / (odds + 1 - self.usual))
        self.most_gaps = self.most_missing.copy()
        for at, field in enumerate(fields):
            self.most_gaps[at] = max(self.most_gaps[at], self._most_unseen(at, field))

    def changes(
        self, sample: Sample, origin: Origin, columns: Iterable[int] | None = None
    ) -> dict[str, Change]:
        """By the column's name. Only the `columns` at these places are checked, if given."""
        ordered = np.sort(sample[:, : len(self.names)], axis=0).T
        values = [column[: np.searchsorted(column, np.nan)] for column in ordered]
        distinct, (missing, gaps) = self._distinct(ordered), self.gap_shares(sample)
        changes: dict[str, Change] = {}
        # A whole number is both an id and a number, and the number says more. It comes last.
        for at in range(len(self.names)) if columns is None else columns:
            draws = min(self._draws(at, distinct, origin), len(sample))
            if len(sample) >= LEAST_ROWS and (
                change := self._gaps(at, missing[at], gaps[at], values, draws, origin)
            ):
                name, change = self._blame_key(at, sample) or (self.names[at], change)
                changes[name] = change
                continue
            if 0.5 < missing[at] < 1:  # the few rows with a value may be very few users'
                filled = np.sort(sample[~np.isnan(sample[:, at]), : len(self.names)], axis=0).T
                draws = min(draws, self._draws(at, self._distinct(filled), origin))
            if len(values[at]) and (
                change := self._values(at, values[at], 1 - missing[at], draws, distinct[at], origin)
            ):
                changes[self.names[at]] = change
        return changes

    def gap_shares(self, sample: Sample) -> tuple[Floats, Floats]:
        """Each column's share of missing values, and of those that are unseen or missing."""
        singles, fields = len(self.encoder.singles), len(self.encoder.fields)
        missing = np.isnan(sample[:, : len(self.names)]).mean(axis=0)
        gaps = missing.copy()
        gaps[:singles] += (sample[:, :singles] <= UNKNOWN).mean(axis=0)
        gaps[singles:fields] += np.nansum(sample[:, singles:fields], axis=0) / len(sample)
        return missing, gaps

    def _most_unseen(self, at: int, field: Field) -> float:
        if field.aspect != "value":  # a short log lacks some weekdays, or even some hours
            return 0 if field.aspect == "hour" and field.count >= 24 else 1
        if self.profiles[at].has_turnover or self.profiles[at].follows_time:
            return 1
        if self.usual[at] > (0.5 if self.has_profiles else 0.15):
            return 1
        is_amount = field.role.kind == "whole" and not field.role.numbered  # its size is checked
        return MOST_UNSEEN if is_amount or field.size > OPEN_ENDED or self.usual[at] > 0.05 else 0

    def _distinct(self, ordered: Floats) -> Floats:
        """Each column's number of values, if it is far lower than random rows have. Else inf."""
        singles, rows = len(self.encoder.singles), ordered.shape[1]
        is_known = ~np.isnan(ordered)
        is_known[:singles] &= ordered[:singles] != UNKNOWN
        is_first = np.ones_like(is_known)
        is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        distinct, known = (is_first & is_known).sum(axis=1), is_known.sum(axis=1)
        # A rounded variety lets a column of two values count when it shows one.
        expected = self.variety.round() * np.minimum(1, known / VARIETY_ROWS)
        return np.where((distinct <= expected / 2) & (known > rows / 2), distinct, np.inf)

    def _draws(self, at: int, distinct: Floats, origin: Origin) -> float:
        """How many independent rows the other columns show the sample to have.

        A thousand candidates for three users are three draws of each user column.
        """
        others = ~self.is_timed & [name != self.names[at] for name in self.names]
        of_ids = distinct[others & self.has_many_ids]
        by_name = {self.names[place]: distinct[place] for place in np.flatnonzero(others)}
        fewest = [*sorted(by_name.values()), np.inf, np.inf, np.inf]
        if not origin.is_log:
            return float(fewest[0])
        # One or two more may have broken along with it, and must not excuse it.
        return float(min([*of_ids, fewest[1 if len(of_ids) < 2 else 2]]))

    def _gaps(
        self,
        at: int,
        missing: float,
        gaps: float,
        values: Sequence[Floats],
        draws: float,
        origin: Origin,
    ) -> Change | None:
        usual, name = self.usual[at], self.names[at]
        if missing <= self.most_missing[at]:
            is_one_id = at < len(self.encoder.singles) and len(np.unique(values[at])) == 1
            if gaps <= self.most_gaps[at] or self._counts_up(name, values):
                return None
            if is_one_id and values[at][0] != UNKNOWN and not origin.is_log:
                return None
        draws = min(draws, origin.calls)
        if draws < 10 or draws * _divergence(gaps, max(usual, 0.01)) < LEAST_SURPRISE:
            return None
        return Change(
            "missing" if missing > self.most_missing[at] else "unseen",
            f"Column {name!r} is unseen or missing in {gaps:.0%} of the rows, and was in "
            f"{usual:.0%} at validation. Check what writes it.",
            is_severe=bool(missing > usual + SEVERE_RISE),
        )

    def _counts_up(self, name: str, values: Sequence[Floats]) -> bool:
        """Whether a column's ids are unseen because they are whole numbers that have grown."""
        for at, check in self.numbers.items():
            later = (
                values[at][values[at] > check.high] if self.names[at] == name else values[at][:0]
            )
            if len(later) > len(values[at]) / 10:
                goes_on = check.profile.trend != 0 or later[0] <= check.clearly_above
                return bool(goes_on and check.has_moved_on(values[at], later))
        return False

    def _blame_key(self, at: int, sample: Sample) -> tuple[str, Change] | None:
        """One message for all of a side table's columns, where its keys are the cause."""
        side = self.roles[at].side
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

    def _values(
        self, at: int, values: Floats, filled: float, draws: float, distinct: float, origin: Origin
    ) -> Change | None:
        """`values` are the share `filled` of the rows, and so of the draws and calls."""
        draws, calls = draws * filled, origin.calls * filled
        if origin.is_log and (change := self._stuck(at, values, min(draws, calls))):
            return change
        if at not in self.numbers or (filled < 0.5 and min(draws, calls) < LEAST_DRAWS):
            return None
        return self.numbers[at].change(values, min(draws, distinct, calls * 4))

    def _stuck(self, at: int, values: Floats, draws: float) -> Change | None:
        value = values[len(values) // 2]
        share = (values == value).mean()
        if share < STUCK or draws < LEAST_DRAWS or self.is_timed[at]:
            return None
        if at in self.numbers:
            if self.numbers[at].may_follow_time or self.roles[at].numbered:
                return None
            usual, shown = self.numbers[at].share_of(value), f"{value:.6g}"
        elif at < len(self.encoder.singles) and value > UNKNOWN and not self.has_many_ids[at]:
            profile, vocabulary = self.profiles[at], self.encoder.singles[at].vocabulary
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
            f"Column {self.names[at]!r} has changed: it is {shown} in {share:.0%} of the rows, "
            "and it varied in training. Check what writes it.",
        )


def _assumed_profiles(encoder: Encoder) -> list[Profile]:
    """Varieties on the low side, from the sizes of the vocabularies and scales."""
    sizes = [0 if field.table.is_list else field.count for field in encoder.fields]
    sizes += [len(scale.knots) for scale in encoder.scales]
    return [Profile(variety=MANY_IDS if size > 2 * MANY_IDS else min(size, 3)) for size in sizes]


def _divergence(share: float, usual: float) -> float:
    """Kullback-Leibler. Times the draws, it bounds minus the log of the chance of `share`."""
    now, before = np.clip([[share, 1 - share], [usual, 1 - usual]], 1e-9, 1)
    return float((now * np.log(now / before)).sum())
