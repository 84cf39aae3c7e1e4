"""Predicting a stream of rows."""
