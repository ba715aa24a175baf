"""The steps that train.py runs."""
