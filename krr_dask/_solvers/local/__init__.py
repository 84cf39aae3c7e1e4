"""Local kernel regression: the rows are divided into cells, each is solved exactly, and predictions blend them.

A *place* is a row's coordinates in the kernel's own distance. Places are clustered twice: into *regions*, which are the
units of regrouping and of tasks, and within each region into *cells*. One such division with its solved cells is a
*stage*, and a model is a sum of stages.
"""
