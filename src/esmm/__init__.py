"""Click and conversion probabilities from a raw impression log, with ESMM (Ma et al., 2018)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esmm.errors import (
    DataError,
    DataWarning,
    EsmmError,
    ModelFileError,
    ObjectStorageError,
    SettingsError,
)
from esmm.runtime.cores import limit_spinning, respect_cpu_quota

if TYPE_CHECKING:
    from esmm.backtesting import backtest
    from esmm.comparison import compare
    from esmm.estimator import ESMM, load
    from esmm.inspection import inspect
    from esmm.nn.embeddings import Bags, Embeddings
    from esmm.nn.losses import esmm_loss
    from esmm.nn.network import ESMMNetwork, Logits, funnel
    from esmm.simulation.simulator import simulate

__all__ = [
    "ESMM",
    "Bags",
    "DataError",
    "DataWarning",
    "ESMMNetwork",
    "Embeddings",
    "EsmmError",
    "Logits",
    "ModelFileError",
    "ObjectStorageError",
    "SettingsError",
    "backtest",
    "compare",
    "esmm_loss",
    "funnel",
    "inspect",
    "load",
    "simulate",
]

limit_spinning()
respect_cpu_quota()

# These names are imported from their modules on first use, so that `esmm --help` doesn't
# wait for PyTorch.
_LAZY_NAMES = {
    "backtesting": ["backtest"],
    "inspection": ["inspect"],
    "comparison": ["compare"],
    "simulation.simulator": ["simulate"],
    "estimator": ["ESMM", "load"],
    "nn.embeddings": ["Bags", "Embeddings"],
    "nn.losses": ["esmm_loss"],
    "nn.network": ["ESMMNetwork", "Logits", "funnel"],
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return getattr(import_module(f"esmm.{module}"), name)
    raise AttributeError(f"module 'esmm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
