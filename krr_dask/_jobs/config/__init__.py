"""From a job file to checked keys."""
