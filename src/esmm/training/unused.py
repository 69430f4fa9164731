"""Settings that turn out to have nothing to act on, once the log's features are known."""

from esmm.data.parsing.columns import Names
from esmm.errors import SettingsError
from esmm.features.encoder import Encoder
from esmm.settings import EVERY_COLUMN, Settings


def check_settings_fit(settings: Settings, encoder: Encoder) -> None:
    """Refuse a setting that this log gives no effect."""
    embedded = [field.role.name for field in encoder.fields]
    for column in settings.dim:
        if column != EVERY_COLUMN and not any(
            Names([column]).find_holder(name) for name in embedded
        ):
            raise SettingsError(
                f"--dim names {column!r}, which gets no embedding: it is a number, or was left "
                "out. Leave it out of --dim, or take it as ids with --categorical."
            )
    if encoder.time is None and settings.window != Settings.model_fields["window"].default:
        raise SettingsError("--window needs the time of the impression. Name it with --time.")
