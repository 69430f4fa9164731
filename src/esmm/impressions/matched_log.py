"""A part of a log, whose events were matched to the impressions of the whole."""

from collections.abc import Mapping, Sequence

from esmm.data.log import Log
from esmm.data.readers.part import Part
from esmm.goals import Goal
from esmm.impressions.events import Matches
from esmm.settings import Settings


class MatchedLog(Log):
    def __init__(
        self, parts: Sequence[Part], settings: Settings, events: Mapping[Goal, Matches]
    ) -> None:
        super().__init__(parts, settings)
        self.events = dict(events)
