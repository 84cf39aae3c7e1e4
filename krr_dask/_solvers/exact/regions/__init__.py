"""The exact solver for maps that outgrow the driver: conjugate gradients over regions of space.

The rows are regrouped by place. Each region then has its part of the tree, of the neighbour preconditioner and of CG's
vectors, on a worker or in files. Work goes in *rounds* of one task for each region. Between them the driver adds up
scalars, and passes on what each region must know of the others: their margins, and the proxies of their trees.
"""
