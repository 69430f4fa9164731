"""Settings that can't be used together, each with the reason."""

from collections.abc import Container

from esmm.errors import SettingsError

# Their losses extend to any tree of goals, and to labels that are shares of a row's impressions.
GENERAL_METHODS = "esmm-plus", "esmm", "likelihood"
NOT_WITH_COUNTS = {
    "weight": "a row's count is its weight",
    "unclicked_kept": "the counts must cover every impression",
    "clicks": "events belong to single impressions",
    "conversions": "events belong to single impressions",
    "events": "events belong to single impressions",
    "converted_at": "a row's conversions have no single time",
    "request": "a row is not one candidate of one request",
}


def check_combination(method: str, used: Container[str]) -> None:
    """`used` has the names of the settings that are neither empty nor at their defaults."""
    if method == "esm2" and "action" not in used:
        raise SettingsError(
            "The method esm2 needs --action, the column of a step between click and "
            "conversion, such as add-to-cart."
        )
    for name in ("goal", "counts") if "objective" in used or method not in GENERAL_METHODS else ():
        if name in used:
            loss = "A custom objective" if "objective" in used else f"The method {method}"
            raise SettingsError(
                f"{loss} is defined for one impression's click and conversion, so it can't take "
                f"--{name}. The methods {', '.join(GENERAL_METHODS)} can."
            )
    for name, reason in NOT_WITH_COUNTS.items() if "counts" in used else ():
        if name in used:
            raise SettingsError(
                f"--{name.replace('_', '-')} has no meaning with --counts: {reason}."
            )
    for name in ("clicks", "conversions", "action") if "events" in used else ():
        if name in used:
            raise SettingsError(
                f"With --events, all labels come from the log's own events, so leave out --{name}."
            )
