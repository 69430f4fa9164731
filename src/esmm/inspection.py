"""`esmm.inspect`: what training would make of a log, without training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from esmm.display.tables import Displayed, Section, Table
from esmm.impressions.funnel import Funnel
from esmm.impressions.long_log import open_labelled
from esmm.runtime.url_names import with_urls
from esmm.runtime.workspace import workspace
from esmm.settings import Settings
from esmm.settings.unused import check_all_used, check_is_for_training
from esmm.training.preparation import prepare


@dataclass(frozen=True)
class Inspection(Displayed):
    funnel: Funnel  # the counts of impressions, clicks and conversions
    columns: dict[str, str]  # how each column would be read, or why it would be left out
    problem: str | None  # why training would stop

    def sections(self) -> Iterator[Section]:
        rows = [["", name, taken_as] for name, taken_as in self.columns.items()]
        yield str(self.funnel), "Columns:", Table([], rows, labels=3)
        if self.problem:
            yield [f"Training would stop. {self.problem}"]


def inspect(data: Any, **settings: Any) -> Inspection:
    """Read a log as `ESMM(**settings).fit(data)` would, and run training's checks on it."""
    parsed = Settings.of(settings)
    check_is_for_training(parsed)
    check_all_used(settings.keys() - {"action"}, parsed)  # the funnel counts the actions
    with workspace(parsed) as scratch:
        prepared = prepare(*open_labelled(data, parsed, is_first=True), scratch)
        problem = prepared.reason_not_trainable()
        return Inspection(
            prepared.dataset.funnel, prepared.columns(), problem and with_urls(problem)
        )
