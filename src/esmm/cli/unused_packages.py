"""Hides packages that no command needs. Arrow and LightGBM would take a second to import them."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

UNUSED = "pandas", "sklearn"


class _Hiding(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in UNUSED else None

    def exec_module(self, module: Any) -> NoReturn:
        raise ModuleNotFoundError(f"The command hides {module.__name__}.", name=module.__name__)


def hide_unused_packages() -> None:
    sys.meta_path.insert(0, _Hiding())
