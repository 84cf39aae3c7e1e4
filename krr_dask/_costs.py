"""The unit costs from which plans and solvers estimate their times. No choice reads the clock.

Thresholds on those estimates, such as how long a pass must be to get a checkpoint, stay beside the code that uses them.

Times are seconds on one core, for float64, with the loops compiled and the data in the page cache. They lie between
those of an AMD EPYC with AVX2 and a 2 GHz Xeon with AVX-512. ``scripts/benchmark unit_costs`` measures the main ones
in isolation; the rest, and the counts, come from the stages of the jobs in ``scripts/benchmark plan_times``, which also
checks the plans made from them. Another processor scales them all much alike, so their ratios still choose well.
"""

#: Operations in a second, in a large matrix product or a Cholesky factorisation.
FLOPS = 35e9
#: The time of float32 arithmetic over that of float64.
FLOAT32_SHARE = 0.45

#: One kernel entry on the fused loops, and what each feature adds to it, there or in BLAS.
FUSED_ENTRY = 1.2e-9
FEATURE = 0.06e-9
#: The same for a profile that is read from a table.
TABULATED_ENTRY = 2.4e-9
#: One entry from a kernel that works on NumPy blocks, from a function of two rows, and from a matrix that is given.
BLOCK_ENTRY = 12e-9
ROW_FUNCTION_ENTRY = 5e-6
GIVEN_ENTRY = 3e-9
#: What each feature adds to a chi2 entry.
CHI2_FEATURE = 2e-9
#: One entry between wide sparse rows, and what each stored value adds: in the L2 norm, and in the L1 norm.
SPARSE_ENTRY = {2: (6e-9, 0.4e-9), 1: (20e-9, 4e-9)}
#: Reading one stored entry, checking it and multiplying by it.
STORED_ENTRY = 4e-9
#: Checksumming and writing one.
WRITTEN_ENTRY = 8e-9
#: What each right-hand side adds to an entry of a product.
COLUMN = 0.15e-9
#: Reading one byte of a block of rows, in a pass.
ROW_BYTE = 2e-9
#: Checking one byte and taking its moments; and a loss with its derivatives at one row.
SURVEY_BYTE = 4e-9
LOSS_ROW = 2e-7
#: Copying, scaling or adding up one entry of a large matrix.
MOVED_ENTRY = 1e-9
#: Ranking one training row for a deviation.
RANKED_ENTRY = 2e-8

#: An entry between two boxes of a tree, and a row's entries in a rough and in an exact product, by the dimension.
#: A rough product's count for less, since they are in float32.
TREE_ENTRY = 1.5e-9
TREE_ENTRIES = {1: (150, 400), 2: (500, 2000), 3: (7000, 35_000)}
#: The entries of a row's gradient by a tree.
TREE_GRADIENT_ENTRIES = {1: 2000, 2: 20_000, 3: 200_000}
#: Cutting the tree and listing its tiles: for each row, and however few they are.
TREE_ROW, TREE_SETUP = 1e-6, 0.5
#: Finding one neighbour of a row, for each dimension; and using one weight of the neighbour preconditioner.
NEIGHBOR, NEIGHBOR_WEIGHT = 0.05e-6, 2e-9

#: Reading one byte of the preconditioner's factor: in memory, and in a file.
FACTOR_BYTE, FILED_FACTOR_BYTE = 0.08e-9, 1.2e-9
#: What each entry of a panel costs beside its arithmetic, and each entry of a triangular solve with one vector.
PANEL_ENTRY = 3e-9
TRIANGLE_ENTRY = 1.2e-9
#: What one step of CG costs however small it is.
STEP = 2e-3
#: What one task on a cluster costs the driver and the scheduler.
CLUSTER_TASK = 2e-3
#: Operations in an eigendecomposition, over the cube of its order, counted at the rate of ``FLOPS``.
EIGEN = 10.0

#: Parsing, staging and splitting one cell of a text file and of a typed one; and what any job takes, start-up aside.
TEXT_CELL, TYPED_CELL = 150e-9, 60e-9
JOB = 0.3
#: Spooling, scoring and writing one test row.
TEST_ROW = 3e-6

#: Typical counts: CG steps for each digit of the residual, on the exact system and on features; ridge solves in a
#: fit with a smooth loss, and with one that has kinks.
STEPS_PER_DIGIT = 4.0
FEATURE_STEPS_PER_DIGIT = 2.7
SMOOTH_SOLVES, KINKED_SOLVES = 6, 20
#: And for all the classes of a softmax together.
SOFTMAX_SOLVES = 25
#: Down to this ``tol``, a solve on the exact system needs only one true residual.
ONE_RESIDUAL_TOL = 1e-4
#: Steps for each digit on the exact system, where the preconditioner has the kernel's whole rank.
COMPLETE_STEPS_PER_DIGIT = 0.8
#: Steps for each digit with the neighbour preconditioner, for a rough kernel in up to three dimensions.
NEAR_STEPS_PER_DIGIT = 2.0
#: Steps on the sampled route for each digit past the two that its start has.
SAMPLED_STEPS_PER_DIGIT = 1.0
#: Steps for each digit on the tiled route. They rise, up to eightfold, as the fourth root of the factor by which the
#: penalty falls short of this share of the rows for each centre.
TILED_STEPS_PER_DIGIT, TILED_EASY_PENALTY = 4.0, 0.05
#: A path's steps over a single fit's, since its smallest penalty sets them; and the rounds of a default grid on CG.
PATH_STEPS, GRID_ROUNDS = 3.0, 2.0
#: An entry of the marginal likelihood and its gradient, and its evaluations for one scale and then for one each.
LIKELIHOOD_ENTRY = 70e-9
ONE_SCALE_EVALUATIONS, EACH_SCALE_EVALUATIONS = 18, 30
#: An entry of one term of the learned kernel and its gradient, in a batch that stays in the cache.
LEARNED_ENTRY = 30e-9

#: In the local solver: computing and clustering one coordinate of a place, and what a cell costs however small it is.
PLACE, CELL = 25e-9, 0.5e-3
#: Making one row's record in a pass, and one row in the sums of an additive part.
RECORD, ADDITIVE_ROW = 0.15e-6, 2e-6
#: One step of Newton's method in a cell, beside its factorisation.
CELL_NEWTON_STEP = 3e-3
#: What a staged fit takes to calibrate and to find importances, and the stages that it usually pays for.
STAGED_FIT, EXPECTED_STAGES = 2.0, 2.0
#: Predicting from a cell: what that costs however few the rows are, and for each value of the cell's features.
CELL_VISIT, VISITED_VALUE = 0.5e-3, 25e-9


def entry(seconds: float, columns: float = 1, float32: bool = False) -> float:
    """Return the time to compute a kernel entry that costs ``seconds``, and to multiply so many columns by it."""
    return (seconds + COLUMN * columns) * (FLOAT32_SHARE if float32 else 1)
