"""Public exception classes."""


class IntractableError(MemoryError, ValueError):
    """Exact inference or a full CPT would exceed the memory limit or the time limit.

    It is raised from a cost estimate, before any memory is allocated.

    Examples
    --------
    >>> import pandas as pd
    >>> from sknbn import BayesianNetworkEstimator, IntractableError
    >>> X = pd.DataFrame([[0] * 41, [1] * 41])
    >>> try:
    ...     BayesianNetworkEstimator([(i, 40) for i in range(40)]).fit(X)
    ... except IntractableError as error:
    ...     print(error)
    The ... of 40 would have 2,199,023,255,552 ...
    """

    __module__ = "sknbn"


class ImpossibleEvidenceError(ValueError):
    """The evidence has probability zero, so the posterior is undefined.

    Examples
    --------
    >>> import pandas as pd
    >>> from sknbn import BayesianNetworkEstimator, ImpossibleEvidenceError
    >>> X = pd.DataFrame({"a": [0, 1], "b": [0, 1], "c": [0, 1]})
    >>> model = BayesianNetworkEstimator([("a", "b"), ("b", "c")], prior="mle").fit(X)
    >>> try:
    ...     model.query("c", {"a": 0, "b": 1})
    ... except ImpossibleEvidenceError as error:
    ...     print(error)
    The evidence is impossible under this model in the rows with index 0. ...
    """

    __module__ = "sknbn"
