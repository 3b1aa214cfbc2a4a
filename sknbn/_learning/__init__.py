"""Parameter learning: from encoded rows and a graph to a `ParameterEstimate`.

`em` is the entry point. It counts complete rows, runs EM on the rest, and takes each
M-step under a prior from `priors`: Dirichlet or pooled. `expert` converts a prior
network to the former. `gibbs` imputes missing values where exact EM is too slow.

`estimate` holds the result and samples its posterior. For incomplete rows that needs
data augmentation (`augmentation`), which runs on rows simulated by `missingness`.
"""
