"""CPTs with an ordinal variable: the average of a log-linear model and a tree."""

from collections.abc import Sequence

from scipy.special import expit

from .._model.types import Floats
from .proportional_fitting import LIKELIHOOD_TEMPERING
from .smooth import count_coefficients, fit_loglinear_table
from .thresholds import fit_tree_table

# Newton's method is cubic in the number of coefficients. Only families with many
# nominal states reach this limit.
MAX_COEFFICIENTS = 400


def fit_ordinal_table(
    counts: Floats, parent_sizes: Sequence[int], is_ordinal: Sequence[bool]
) -> Floats | None:
    """Return the CPT, or None if the family is trivial or has too many coefficients.

    `is_ordinal` has a flag for each parent, and then for the child. A nominal child
    may change smoothly with its parents or at thresholds, so both models are fitted,
    and averaged by their tempered marginal likelihoods.
    """
    sizes = [*parent_sizes, counts.shape[1]]
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    shape, is_ordinal = [sizes[a] for a in axes], [is_ordinal[a] for a in axes]
    is_trivial = len(axes) < 2 or sizes[-1] < 2 or not counts.any()
    if is_trivial or count_coefficients(shape, is_ordinal) > MAX_COEFFICIENTS:
        return None
    table, loglinear_score = fit_loglinear_table(counts.reshape(shape), is_ordinal)
    if not is_ordinal[-1]:
        tree_table, tree_score = fit_tree_table(counts.reshape(shape), is_ordinal)
        tree_weight = expit(LIKELIHOOD_TEMPERING * (tree_score - loglinear_score))
        table = (1 - tree_weight) * table + tree_weight * tree_table
    return table.reshape(counts.shape)
