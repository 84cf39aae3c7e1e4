"""Scoring a stored model on labelled data, beside another model and the profile of its training rows."""
