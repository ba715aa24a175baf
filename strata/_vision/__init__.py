"""From a picture to the rows that the text model reads."""

from strata._vision.vision import Picture, Vision

__all__ = ["Picture", "Vision"]
