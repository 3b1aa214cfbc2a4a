"""The stacked ensemble of strategy="blend" (stacked generalization; Wolpert, 1992).

Its experts are a Bayesian network (the teacher), an MLP, a linear model and, for one
target variable, boosted trees. Each is cross-validated, and the held-out predictions
determine their weights. `fitting.fit_ensemble` is the entry point.
"""
