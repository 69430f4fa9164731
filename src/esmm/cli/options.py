"""Command-line flags, generated from `Settings` so that each setting is defined once."""

import inspect
import tomllib
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from esmm.errors import SettingsError
from esmm.runtime.files import check_output
from esmm.settings import Settings
from esmm.settings.unused import COLUMN_SETTINGS, unused_settings
from esmm.settings.values import Flag, many

Command = Callable[..., None]

FLAGS = {
    name: item
    for name, field in Settings.model_fields.items()
    for item in field.metadata
    if isinstance(item, Flag)
}
_GROUPS = {
    name: Group.create_ordered(name) for name in dict.fromkeys(f.group for f in FLAGS.values())
}
_CONFIG = Parameter(metavar="FILE.toml", help="Read settings from this file. Flags override them.")


def with_settings(
    names: Collection[str], *, defaults: bool = True, from_config: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command `--config` and the flags `names`, and pass it what was set as `settings`.

    Flags stay text here; `Settings` converts and checks them as it does Python's and TOML's.
    `defaults` says whether the help shows default values. The settings `from_config` get no flag,
    and are read only from the file.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(*arguments: Any, config: Path | None = None, **options: Any) -> None:
            from_file = read_config(config) if config else {}
            # One file serves every command, so each takes the settings that apply to it.
            Settings.parsed(from_file)
            settings = {
                name: value for name, value in from_file.items() if name in (*names, *from_config)
            }
            flags = {name: options.pop(name) for name in names if name in options}
            settings = _merged(settings, flags)
            if config and (out := options.get("out")):
                check_output(out, [config])
            command(*arguments, **options, settings=settings)

        declared = inspect.signature(command).parameters.values()
        added = {"config": Annotated[Path | None, _CONFIG]} | {
            name: _flag(name, defaults) for name in names
        }
        parameters = [p for p in declared if p.name != "settings"] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in added.items()
        ]
        del with_flags.__wrapped__
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_flags

    return decorate


def _merged(config: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags override the file. A file's setting that a flag leaves without effect is dropped."""
    if not (config and flags):
        return config | flags
    for label in ("click", "conversion"):
        if label in flags:
            config = {name: value for name, value in config.items() if name != f"{label}s"}
    settings = config | flags
    if "ignore" in config and "ignore" in flags:  # or an outcome would silently become a feature
        settings["ignore"] = [*many(config["ignore"]), *flags["ignore"]]
    disabled = unused_settings(config, Settings.parsed(settings)).keys() - flags.keys()
    disabled -= {*unused_settings(config, Settings.parsed(config)), *COLUMN_SETTINGS}
    return _without(settings, disabled)


def without_method(settings: dict[str, Any], methods: Collection[str]) -> dict[str, Any]:
    """Drop the file's method, since the flags of `compare` name the `methods` to use."""
    loses_action = settings.get("method") == "esm2" and "esm2" not in methods
    return _without(settings, {"method", "action"} if loses_action else {"method"})


def _without(settings: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in names}
    if "action" in names and (action := settings.get("action")):
        # The action happens after the click, so it must not become a feature.
        kept["ignore"] = [*many(settings.get("ignore", ())), action]
    return kept


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML file of settings, whose names may have dashes or underscores."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def default_text(name: str) -> str:
    default = Settings.model_fields[name].default
    if not FLAGS[name].placeholder or default in (None, (), {}):
        return ""
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()


def _flag(name: str, defaults: bool) -> Any:
    flag, default = FLAGS[name], default_text(name) * defaults
    description = f"{Settings.model_fields[name].description}"
    kind = list[str] if flag.repeats else str if flag.placeholder else bool
    parameter = Parameter(
        group=_GROUPS[flag.group],
        metavar=flag.placeholder or None,
        help=f"{description} Default: {default}." if default else description,
        json_list=False,
    )
    return Annotated[kind | None, parameter]
