"""The learned kernel: a sum of terms, each on its own warps of the features.

``tuning`` leads a fit. It draws a ``pool`` of rows, and learns the parameters of the ``terms`` from it: by ``descent``
where rows are many, and by ``variational`` inference where they are few. ``penalty`` then scores the held-out rows.
"""
