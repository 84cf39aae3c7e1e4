"""Where work runs and what surrounds it: tasks, budgets, checkpoints and progress."""
