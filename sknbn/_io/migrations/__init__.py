"""Converts the objects in a file of an earlier format to the current one.

Formats 1 and 2 differ only in their context, and listed an estimator's state under keys
of their own. Format 3 has named fields. Format 4 adds conditional distributions and the
fitted prior.
"""

from typing import Any

from ..._model.serialization import State, restore_object
from .context import read_context
from .networks import read_tabular_network, upgrade_estimator_state
from .understudy import understudy_state

VERSION = 4


def upgrade_object(saved_name: str, state: State, version: int) -> Any:
    """Construct an object from its named fields, in a file of any `version`."""
    if version < 4 and saved_name == "Network":
        return read_tabular_network(state)
    if version < 4 and saved_name == "BayesianNetworkEstimator":
        state = upgrade_estimator_state(state)
    if version < 4 and saved_name == "Measurement":
        state = state | {"is_legacy": True}
    return restore_object(saved_name, state)


def upgrade_estimator(old: State, version: int) -> Any:
    """Construct an estimator from its state in format 1 or 2."""
    params, fitted = old["params"], {}
    if "columns" in old:
        fitted = old["attributes"] | {"columns_": old["columns"]}
    if "states" in old:
        schema = {key: old[key] for key in ("states", "ordered")}
        fitted |= {
            "schema_": restore_object("Schema", schema),
            "dag_is_given_": old["dag_is_given"],
            "context_model_": read_context(old, version),
        }
    if "tables" in old:
        graph = restore_object("Graph", {"parents": old["parents"]})
        fitted["network_"] = read_tabular_network({**old, "graph": graph})
        fitted["counts_"] = counts = old["counts"]
        # After EM these are expected counts, whose fractional parts were not observed.
        used_em = counts and fitted.get("n_iter_", 1) > 1
        fitted["seen_"] = [array.round() for array in counts] if used_em else None
        fitted["imputations_"], fitted["hidden_"] = None, []
    if "log_weights" in old:
        fitted["log_weights_"] = old["log_weights"]
    state = {"params": params, "fitted": fitted}
    state = understudy_state(old, state) if "module" in old else state
    return upgrade_object(old["kind"], state, version)
