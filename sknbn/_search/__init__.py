"""Structure learning on integer codes; `sknbn.structure` is its public interface.

A family is a variable with its parents. `u` and `v` are indices of variables, and an
edge is (u, v) = (parent, child). `sizes` holds each variable's number of states.

Every algorithm obeys `constraints`, which defines the graphs that may be returned.

Score-based search (`ScoreSearch`), from the outermost loop inwards:

1. `structural_em` imputes missing values and repeats steps 2 to 5 on the completions.
2. `order_search` alternates between scoring more families and optimizing among them.
3. `screening` selects candidate parents by approximate tests, and `neighbourhood`
   lists the families to score, which differ from the current ones by a candidate.
4. `scorer` scores and caches families, with a function from `scores` or the pooled
   score of `_learning`. `linear_trend` adds a regression model for ordinal children.
5. `orders` finds a high-scoring graph of scored families, by annealing over orders.
6. `pruning` then removes edges from the result until exact inference is tractable.

With ``scoring="regression"``, `regression_search` replaces step 1, and
`regression_scorer` the tests and scores of steps 3 and 4, with the basis functions of
`regression_basis`. `residual_tests` then adds the parents that are not additive.

`k2` (`K2Search`) replaces steps 2, 3 and 5 with greedy selection in a given order.

`pc` (`PCSearch`) and `check_dag` test independences, and `chow_liu` (`TreeSearch`)
maximizes mutual information. They do not impute. `independence` computes G² on the
available cases, which `contingency` counts, and `selection_bias` reweights those cases.

Bayesian model averaging (`AveragedNetworks`): `graph_sampling` collects families as in
steps 3 and 4, `order_mcmc` samples graphs of those families, and `batch_pruning` prunes
the samples. `marginal` computes the marginal likelihood of a given graph.

Imputation is by `_learning.gibbs`, or for regressions `_learning.initial_imputation`.
"""
