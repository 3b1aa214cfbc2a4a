"""`from_tables`, and the conditional distributions of `sknbn.tables`."""

import copy
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from oracle import enumerate_joint, make_network_from_tables, random_tables
from pandas.testing import assert_frame_equal

from sknbn import BayesianNetworkEstimator, IntractableError
from sknbn.datasets import make_network
from sknbn.tables import from_function, noisy_max, noisy_or

from_tables = BayesianNetworkEstimator.from_tables


def make_binary_row(p):
    return {"yes": p, "no": 1 - p}


SPRINKLER = {
    "wet": {
        ("rain", "sprinkler"): {
            ("no", "no"): make_binary_row(0),
            ("yes", "yes"): {"no": 0.01, "yes": 0.99},
            ...: make_binary_row(0.9),
        }
    },
    "cloudy": pd.Series(make_binary_row(0.5)),
    "sprinkler": {"cloudy": {"no": make_binary_row(0.5), "yes": make_binary_row(0.1)}},
    "rain": pd.DataFrame(
        [make_binary_row(0.8), make_binary_row(0.2)],
        pd.Index(["yes", "no"], name="cloudy"),
    ),
}


def test_from_tables_accepts_every_table_form():
    model = from_tables(SPRINKLER, on_impossible="nan")
    assert model.query("wet")["yes"] == pytest.approx(0.6471)
    assert list(model.states_) == list(SPRINKLER)
    assert model.query("wet", {"rain": "no"}, do={"sprinkler": "yes"})[
        "yes"
    ] == pytest.approx(0.9)
    assert model.on_impossible == "nan"


@given(random_tables())
def test_from_tables_accepts_any_row_and_parent_order(tables):
    shuffled = {}
    for name, table in make_network_from_tables(tables).cpts_.items():
        if table.index.nlevels > 1:
            table = table.reorder_levels(table.index.names[::-1])
        shuffled[name] = table.sample(frac=1, random_state=0)
    assert_allclose(
        from_tables(shuffled).query(list(tables)), enumerate_joint(tables)[1]
    )


def test_from_tables_preserves_label_and_name_types():
    X = pd.DataFrame(
        {0: [True, False, True], (1, 2): [1, 2, 2], "c": pd.cut([1, 5, 9], 2)}
    )
    model = BayesianNetworkEstimator([(0, (1, 2)), ((1, 2), "c"), (0, "c")]).fit(X)
    for name, table in from_tables(model.cpts_).cpts_.items():
        assert_frame_equal(table, model.cpts_[name], check_categorical=False)


def test_from_tables_normalizes_rounded_rows():
    model = from_tables({"die": dict.fromkeys("abc", 0.333)})
    assert_allclose(model.query("die"), 1 / 3)


def make_sprinkler_table(rows_by_label):
    return {"sprinkler": {"cloudy": rows_by_label}}


ROW_PATTERN = r"P\(sprinkler \| cloudy='no'\)"
INVALID_TABLES = {
    ROW_PATTERN + r" is \[0.5, 0.49\].*sums to 0.99": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": {"yes": 0.5, "no": 0.49}}
    ),
    ROW_PATTERN + r" is \[1.5, -0.5\]": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": make_binary_row(1.5)}
    ),
    ROW_PATTERN + " is .* sums to nan": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": make_binary_row(np.nan)}
    ),
    ROW_PATTERN + " is not given": make_sprinkler_table({"yes": make_binary_row(0)}),
    ROW_PATTERN + " is given twice": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": make_binary_row(0), "no ": make_binary_row(1)}
    ),
    ROW_PATTERN + " needs a number for each": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": {"Yes": 1, "no": 0}}
    ),
    ROW_PATTERN + " needs a number .*'50%'": make_sprinkler_table(
        {"yes": make_binary_row(0), "no": {"yes": "50%", "no": 0}}
    ),
    "cloudy='nay'.*Did you mean 'no'": make_sprinkler_table(
        {"yes": make_binary_row(0), "nay": make_binary_row(0)}
    ),
    "cloudy=None": make_sprinkler_table(
        {"yes": make_binary_row(0), None: make_binary_row(0)}
    ),
    "a label for each of the parents": {
        "wet": {("rain", "sprinkler"): {"no": make_binary_row(0)}}
    },
    "'clouds'. Did you mean 'cloudy'": {"rain": {"clouds": {...: make_binary_row(0)}}},
    "cycle: .*cloudy": {"cloudy": {"wet": {...: make_binary_row(0)}}},
    "'rain' comes twice": {"rain": {"rain": {...: make_binary_row(0)}}},
    "named after the parents": {"rain": SPRINKLER["rain"].reset_index(drop=True)},
    "numbers only.*set_index": {
        "rain": pd.DataFrame([{"cloudy": "yes"} | make_binary_row(1)])
    },
    "under the parents' names": {
        "rain": {"yes": make_binary_row(0.8), "no": make_binary_row(0.2)}
    },
    "must be a DataFrame": {"cloudy": [0.5, 0.5]},
    "not blank": {"cloudy": {"": 0.5, "no": 0.5}},
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_from_tables_error_names_invalid_row(message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_tables(SPRINKLER | INVALID_TABLES[message])


def test_cpts_are_read_only_copies(asia):
    table = asia.cpts_["smoke"]
    table.iloc[0] = [0.2, 0.8]
    with pytest.raises(TypeError, match="from_tables"):
        asia.cpts_["smoke"] = table
    with pytest.raises(TypeError, match="from_tables"):
        asia.cpts_.update(smoke=table)
    assert asia.query("smoke")["yes"] == 0.5
    edited = from_tables(asia.cpts_ | {"smoke": table})
    assert edited.query("lung")["yes"] == pytest.approx(0.2 * 0.1 + 0.8 * 0.01)
    for duplicate in copy.deepcopy(asia.cpts_), pickle.loads(pickle.dumps(asia.cpts_)):
        assert type(duplicate) is dict


def test_noisy_or_matches_hand_computed_cpt():
    table = noisy_or(
        {"a": 0.8, "b": {"lo": 0, "hi": 0.5}}, leak=0.1, absent=0, present=1
    )
    assert table[1].to_dict() == pytest.approx(
        {(0, "lo"): 0.1, (0, "hi"): 0.55, (1, "lo"): 0.82, (1, "hi"): 0.91}
    )
    model = from_tables({"a": {1: 1, 0: 0}, "b": {"hi": 1, "lo": 0}, "c": table})
    assert model.query("c")[1] == pytest.approx(0.91)


def test_noisy_max_equals_maximum_of_independent_effects():
    rng = np.random.default_rng(0)
    effects = {"a": rng.dirichlet([1] * 4, 2), "b": rng.dirichlet([1] * 4, 3)}
    causes = {
        name: {x: {y: row[y] for y in (1, 2, 3)} for x, row in enumerate(effect)}
        for name, effect in effects.items()
    }
    leak = [0.7, 0.2, 0, 0.1]
    table = noisy_max(causes, states=range(4), leak=dict(enumerate(leak)))
    expected = np.zeros((2, 3, 4))
    for a, b, i, j, k in itertools.product(*map(range, (2, 3, 4, 4, 4))):
        expected[a, b, max(i, j, k)] += (
            effects["a"][a, i] * effects["b"][b, j] * leak[k]
        )
    assert_allclose(table, expected.reshape(6, 4))


def test_noisy_max_gives_unreachable_state_zero_probability():
    effect = {0: 0.7, 1: 0.1, 2: 0.2}
    assert not noisy_max({"a": {"on": effect}}, states=range(4))[3].any()


def test_from_function_builds_deterministic_cpt():
    dice = {"a": range(1, 7), "b": range(1, 7)}
    tables = dict.fromkeys(dice, dict.fromkeys(range(1, 7), 1 / 6))
    model = from_tables(tables | {"sum": from_function(lambda a, b: a + b, dice)})
    assert model.states_["sum"] == list(range(2, 13))
    assert model.query("sum")[7] == pytest.approx(1 / 6)
    declared = from_function(lambda a: "x", {"a": [1]}, states=["y", "x"])
    assert declared.to_numpy().tolist() == [[0, 1]]


def test_table_functions_accept_series_as_dict(asia):
    table = from_function(lambda x: asia.query("lung", {"xray": x}), {"x": ["yes"]})
    assert table.loc["yes"].tolist() == asia.query("lung", {"xray": "yes"}).tolist()
    strengths, leak = {"low": 0.1, "high": 0.5}, {1: 0.1}
    assert_frame_equal(
        noisy_or({"a": pd.Series(strengths)}).to_frame(),
        noisy_or({"a": strengths}).to_frame(),
    )
    assert noisy_max({}, states=[0, 1], leak=pd.Series(leak))[
        1
    ].item() == pytest.approx(0.1)


def test_from_tables_accepts_tuple_labels_of_one_parent():
    cpt_rows = {(0, 0): {"hit": 1, "miss": 0}, (0, 1): {"hit": 0, "miss": 1}}
    tables = {"cell": {(0, 0): 0.25, (0, 1): 0.75}, "shot": {"cell": cpt_rows}}
    assert from_tables(tables).query("shot")["hit"] == pytest.approx(0.25)


def test_from_function_copies_returned_dict():
    row = {}
    table = from_function(lambda p: row.update(x=p, y=1 - p) or row, {"p": [0, 1]})
    assert table["x"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: noisy_or({"a": 80}), "a='yes' is {'yes': 80}"),
        (lambda: noisy_or({"a": 0.5}, leak=-1), "the leak"),
        (lambda: noisy_or({"a": 0.5}, absent="yes"), "distinct"),
        (lambda: noisy_max({"a": 0.5}, states=[0, 1]), "a dict for each"),
        (lambda: noisy_max({"a": {1: {1: 0.6, 2: 0.6}}}, states=[0, 1, 2]), "a=1"),
        (lambda: noisy_max({"a": {1: {"hi": 0.6}}}, states=[0, 1]), "'hi'"),
        (lambda: from_function(lambda a: a or None, {"a": [1, 0]}), "a=0"),
        (lambda: from_function(lambda a: a, {"a": [1, 2]}, states=[1]), "a=2"),
        (lambda: from_function(lambda a: {"x": 0.5}, {"a": [1]}), "sums to 1"),
        (lambda: from_function(min, ["a", "b"]), "a dict"),
        (lambda: from_function(lambda a: [1], {"a": [1]}), "a state or a dict"),
        (lambda: noisy_or([("a", 0.5)]), "causes must be a dict"),
        (lambda: noisy_max([("a", {})], states=[0, 1]), "causes must be a dict"),
        (lambda: from_function(min, {"a": "yes"}), "a list"),
    ],
)
def test_table_functions_reject_invalid_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_oversized_cpt_raises_before_allocation():
    names = [f"x{i}" for i in range(40)]
    roots = dict.fromkeys(names, make_binary_row(0.5))
    for build in (
        lambda: noisy_or(dict.fromkeys(names, 0.5)).to_frame(),
        lambda: from_function(max, dict.fromkeys(names, (0, 1))),
        lambda: from_tables(roots | {"y": {tuple(names): {...: make_binary_row(0.5)}}}),
    ):
        with pytest.raises(IntractableError, match="fewer parents"):
            build()


def test_builtin_networks_have_fixed_parameters(asia):
    assert asia.cpts_["dysp"]["yes"].tolist() == [
        0.9,
        0.9,
        0.9,
        0.8,
        0.7,
        0.7,
        0.7,
        0.1,
    ]
    table = make_network(3, tables="noisy-or", random_state=0).cpts_["x2"]
    assert table[1].tolist() == pytest.approx(
        [0.04253081, 0.64060919, 0.84577939, 0.94211253]
    )
