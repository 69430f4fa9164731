"""The model being served."""

import hashlib
import logging
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from esmm.errors import DataError, EsmmError, ModelFileError, SettingsError
from esmm.explanation.contributions import Explainer
from esmm.explanation.tables import largest_as_records
from esmm.io.model_file import load_model
from esmm.model.pipeline import Pipeline
from esmm.runtime.object_storage import Location
from esmm.serving.events import EventReader
from esmm.serving.replay import clock_of
from esmm.serving.requests import Row, batch_of
from esmm.serving.warm_up import warm_up

logger = logging.getLogger("esmm.serving")


class Served:
    """A loaded model whose kernels are compiled, ready for requests."""

    def __init__(self, path: Path, shown_as: Location | None = None) -> None:
        if not path.is_file():
            raise ModelFileError(f"There is no model file at {path}.")
        # Load a copy, since overwriting a memory-mapped file while it is read kills the process.
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copyfile(path, Path(folder) / "model"))
            self.model = model = load_model(copy, shown_as or path)
            with copy.open("rb") as file:
                self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if model.needs_records:
            raise EsmmError("A model of Ali-CCP needs its common file. Use predict, or export.")
        warm_up(model)
        self.pipeline = Pipeline(model, on_drift=logger.warning)
        self.events = EventReader(model) if model.history else None
        self.replay_warnings: list[str] = []  # about acknowledged events that its history lacks

    def answer(self, rows: list[Row], context: Row, explained: int) -> dict[str, Any]:
        """Each score of each row and, if asked for, so many of each row's largest contributions."""
        names = self.pipeline.output_names
        if not rows:
            return {name: [] for name in [*names, *["explanations"] * bool(explained)]}
        encoded = self.pipeline.inputs(*batch_of(rows, context, self.model), is_request=True)
        answer = dict(zip(names, self.model.score(encoded).tolist(), strict=True))
        if explained:
            answer["explanations"] = largest_as_records(self._explainer, encoded, explained)
        return answer

    @cached_property
    def _explainer(self) -> Explainer:
        try:
            return Explainer(self.model)
        except SettingsError as error:
            raise DataError(str(error)) from None

    def alarms(self) -> dict[str, str]:
        """Return a message for each column that has drifted lately."""
        return self.pipeline.drift.alarms.copy()

    def clock(self) -> float | None:
        return clock_of(self.model.history) if self.model.history else None
