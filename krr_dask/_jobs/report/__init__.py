"""What a job says of its model: scores, metrics.json and report.html."""
