"""torchmetrics: which metric's state is gathered."""

from __future__ import annotations

from typing import Any

from commcheck._guard.adapters.adapter import Adapter, Variables
from commcheck._guard.model.label import METRIC, Label, named


def _of_collection(variables: Variables, tensor: Any) -> Label:
    return named(METRIC, str(variables["k"]))


def _of_metric(variables: Variables, tensor: Any) -> Label:
    return named(METRIC, type(variables["self"]).__name__)


ADAPTER = Adapter(
    "torchmetrics",
    "torchmetrics",
    {
        "torchmetrics.collections:MetricCollection._compute_and_reduce": _of_collection,
        "torchmetrics.metric:Metric._sync_dist": _of_metric,
    },
)
