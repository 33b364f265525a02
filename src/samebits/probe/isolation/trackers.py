"""Keeps experiment trackers offline when the script's own code, not the environment, chooses the server."""

from __future__ import annotations

import functools
import importlib.util
import os
from types import ModuleType
from typing import Any

from ...intercept.imports import when_imported
from ...model.plan import Plan


def install(plan: Plan) -> None:
    when_imported("wandb", _keep_wandb_offline)
    when_imported("mlflow.tracking._tracking_service.utils", lambda module: _keep_mlflow_local(module, plan))


def _keep_wandb_offline(wandb: Any) -> None:
    init = getattr(wandb, "init", None)
    if init is None:  # a folder of logs, imported as a namespace package
        return

    @functools.wraps(init)
    def init_offline(*args: Any, **kwargs: Any) -> Any:
        disabled = (kwargs.get("mode") or os.environ.get("WANDB_MODE")) == "disabled"
        return init(*args, **{**kwargs, "mode": "disabled" if disabled else "offline"})

    wandb.init = init_offline


def _keep_mlflow_local(tracking: ModuleType, plan: Plan) -> None:
    """Every MLflow client gets its store from this registry, whatever address it was given."""
    registry = getattr(tracking, "_tracking_store_registry", None)
    if registry is None:
        return
    get_store = registry.get_store
    folder = os.path.join(plan.trackers, "mlflow")

    def get_local_store(store_uri: str | None = None, artifact_uri: str | None = None) -> Any:
        os.makedirs(folder, exist_ok=True)
        if importlib.util.find_spec("sqlalchemy") and importlib.util.find_spec("alembic"):
            return get_store(f"sqlite:///{folder}/mlflow.db", os.path.join(folder, "artifacts"))
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        return get_store(os.path.join(folder, "runs"), os.path.join(folder, "runs"))

    registry.get_store = get_local_store
