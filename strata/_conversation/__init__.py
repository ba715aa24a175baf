"""Turns, streams and Sessions."""
