"""Lightning: the name under which a value was logged."""

from __future__ import annotations

from typing import Any

from commcheck._guard.adapters.adapter import Adapter, Variables
from commcheck._guard.model.label import METRIC, Label, named


def _of_result(variables: Variables, tensor: Any) -> Label:
    return named(METRIC, str(variables["self"].meta.name))


def _adapter(package: str, root: str) -> Adapter:
    metric = f"{root}.trainer.connectors.logger_connector.result:_ResultMetric"
    return Adapter(
        "Lightning", package, {f"{metric}.{n}": _of_result for n in ("update", "compute")}
    )


ADAPTERS = [
    _adapter("lightning", "lightning.pytorch"),
    _adapter("pytorch_lightning", "pytorch_lightning"),
]
