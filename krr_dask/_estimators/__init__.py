"""The scikit-learn estimators: thin wrappers that check input and expose a model."""
