"""For testing code that uses strata, and backends that plug into it."""

from strata._devices.conformance.report import BackendReport, CheckResult
from strata._devices.conformance.runner import check_backend
from strata.testing._scripted import ScriptedModel, ScriptedReply, SeenRequest, scripted_model

__all__ = [
    "BackendReport",
    "CheckResult",
    "ScriptedModel",
    "ScriptedReply",
    "SeenRequest",
    "check_backend",
    "scripted_model",
]
