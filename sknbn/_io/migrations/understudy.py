"""Migration of an understudy from formats 1 and 2, which list weights by position."""

from ..._model.serialization import State, restore_object

PERCEPTRON_WEIGHT_NAMES = [
    f"perceptron.{i}.{name}" for i in (0, 2, 4) for name in ("weight", "bias")
]
PAPER_WEIGHT_NAMES = [
    "first.weight",
    "second.weight",
    "second.bias",
    "last.weight",
    "last.bias",
    "h0",
]


def understudy_state(old: State, state: State) -> State:
    """Add the fields of an understudy to `state`, under their saved names."""
    names = PAPER_WEIGHT_NAMES if old["module"] == "paper" else PERCEPTRON_WEIGHT_NAMES
    net = {key: old[key] for key in ("module", "rounds", "history")}
    net["weights"] = dict(zip(names, old["weights"], strict=True))
    bare = {"mean": state["fitted"].pop("teacher_gap_")}
    state["fitted"] |= {
        "net_": restore_object("SavedNet", net),
        "orders_": old["orders"],
        "gaps_": {
            "bare": restore_object("Gap", bare),
            "refined": restore_object("Gap", {}),
        },
        "seed_": 0,
        "pool_": None,
    }
    # These formats predate `refine`, so False preserves their predictions.
    state["params"]["refine"] = False
    return state
