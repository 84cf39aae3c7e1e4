"""Batch jobs: from a YAML file to a folder of results, safe to leave alone."""
