"""For testing code that uses strata."""

from strata.testing._scripted import ScriptedModel, ScriptedReply, SeenRequest, scripted_model

__all__ = ["ScriptedModel", "ScriptedReply", "SeenRequest", "scripted_model"]
