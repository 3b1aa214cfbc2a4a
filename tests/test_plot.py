import io
import itertools
import pickle
import re
import subprocess
import sys
from importlib.resources import files

import matplotlib as mpl
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import same_color
from matplotlib.patches import ArrowStyle, FancyArrowPatch, FancyBboxPatch, Rectangle
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import StandardScaler

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkClassifier,
    NeuralBNUnderstudy,
)
from sknbn.datasets import make_network
from sknbn.metrics import sample_mae
from sknbn.plot import plot_agreement, plot_network, plot_posteriors
from sknbn.plot._layout import Layout
from sknbn.plot._posteriors import _format_bar_text, _summarize_draws
from sknbn.plot._style import ACCENT_COLOR
from sknbn.structure import PCSearch, TreeSearch

mpl.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def alarm():
    return BayesianNetworkEstimator.read(
        files("pgmpy") / "utils" / "example_models" / "alarm.bif.gz"
    )


@pytest.fixture(scope="module")
def deterministic_chain():
    X = pd.DataFrame({"a": ["x", "y"], "b": ["x", "y"], "c": ["x", "y"]})
    edges = [("a", "b"), ("b", "c")]
    return BayesianNetworkEstimator(edges, prior="mle", on_impossible="nan").fit(X)


def get_patches(ax, patch_type):
    return [patch for patch in ax.patches if isinstance(patch, patch_type)]


def get_texts(ax):
    return [text.get_text() for text in ax.texts]


def get_highlighted_nodes(ax, model):
    boxes = zip(model.states_, get_patches(ax, FancyBboxPatch), strict=True)
    return {
        name for name, box in boxes if same_color(box.get_edgecolor(), ACCENT_COLOR)
    }


def make_layout(dag):
    rng = np.random.default_rng(0)
    return Layout.from_dag(dag, {name: rng.uniform(20, 120, 2) for name in dag})


def count_crossings(layout):
    # Curves are flattened coarsely unless they are large.
    scale = mpl.transforms.Affine2D().scale(10)
    paths = [path.transformed(scale) for path in layout.paths.values()]
    pairs = itertools.combinations(paths, 2)
    return sum(a.intersects_path(b, filled=False) for a, b in pairs)


@pytest.mark.parametrize("n_parents", [0, 1, 2, 4])
def test_layout_routes_edges_downward_without_intersecting_boxes(n_parents):
    dag = make_network(20, n_parents=n_parents, random_state=0).dag_
    dag.add_edges_from([("separate", "component")])
    dag.add_node("isolated")
    layout = make_layout(dag)
    for a, b in itertools.combinations(layout.boxes.values(), 2):
        assert not a.overlaps(b)
    assert set(layout.paths) == set(dag.edges)
    for (parent, child), path in layout.paths.items():
        assert layout.boxes[parent].contains(*path.vertices[0])
        assert layout.boxes[child].contains(*path.vertices[-1])
        assert (np.diff(path.vertices[:, 1]) > -1e-9).all()
        for box in layout.boxes.values():
            assert not path.intersects_bbox(box.padded(-0.1), filled=False)


def test_layout_minimizes_crossings(alarm):
    tree = nx.bfs_tree(nx.random_labeled_tree(40, seed=0), 0)
    assert count_crossings(make_layout(tree)) == 0
    assert count_crossings(make_layout(tree.reverse())) == 0
    assert 0 < count_crossings(make_layout(alarm.dag_)) <= 8


def test_layout_puts_isolated_nodes_in_grid():
    layout = Layout.from_dag(
        nx.empty_graph(36, nx.DiGraph), dict.fromkeys(range(36), (30, 30))
    )
    assert 0.5 < layout.extent.width / layout.extent.height < 2


def test_layout_of_deep_graph_avoids_recursion_limit():
    assert len(make_layout(nx.path_graph(1100, nx.DiGraph)).boxes) == 1100


@pytest.mark.parametrize("plot", [plot_network, plot_posteriors])
@pytest.mark.parametrize("inches", [None, 6])
def test_plots_keep_text_inside_boxes(alarm, plot, inches):
    ax = plot(alarm, ax=plt.subplots()[1] if inches else None)
    if inches:
        ax.figure.set_size_inches(inches, 2 * inches)
    ax.figure.draw_without_rendering()
    boxes = [box.get_window_extent() for box in get_patches(ax, FancyBboxPatch)]
    extents = [text.get_window_extent() for text in ax.texts]
    assert len(get_patches(ax, FancyArrowPatch)) == 46
    assert all(ax.figure.bbox.count_contains(box.corners()) == 4 for box in boxes)
    for extent in extents:
        assert any(box.count_contains(extent.corners()) == 4 for box in boxes)
    if not inches:
        assert all(extent.count_overlaps(extents) == 1 for extent in extents)
        assert ax.texts[0].get_fontsize() == pytest.approx(10, abs=0.2)


def test_plot_network_limits_font_size_in_large_axes():
    ax = plot_network([("a", "b")], ax=plt.subplots(figsize=(10, 10))[1])
    ax.figure.draw_without_rendering()
    assert 10 <= ax.texts[0].get_fontsize() <= 13


def test_plot_network_accepts_every_graph_type(asia):
    X = asia.sample(200, random_state=0)
    classifier = NetworkClassifier(BayesianNetworkEstimator(asia.dag_))
    classifier.fit(X.drop(columns="lung"), X["lung"])
    edges = list(asia.dag_.edges)
    for graph in asia, edges, asia.to_pgmpy(), TreeSearch().fit(X), classifier:
        assert sorted(get_texts(plot_network(graph))) == sorted(X)


def test_plot_network_highlights_only_given_edges(asia):
    ax = plot_network(asia, highlight=[("smoke", "lung")])
    arrows = zip(asia.dag_.edges, get_patches(ax, FancyArrowPatch), strict=True)
    orange = [
        edge for edge, arrow in arrows if same_color(arrow.get_fc(), ACCENT_COLOR)
    ]
    assert orange == [("smoke", "lung")]


def test_plot_network_draws_undirected_edges_without_arrowheads(asia):
    cpdag = PCSearch().fit(asia.sample(10_000, random_state=0)).cpdag_
    undirected = [edge for edge in cpdag.edges if edge[::-1] in cpdag.edges]
    pair = [("smoke", "bronc"), ("bronc", "smoke")]
    for highlight in pair, pair[:1], pair[1:]:
        edges = get_patches(plot_network(cpdag, highlight=highlight), FancyArrowPatch)
        lines = [e for e in edges if type(e.get_arrowstyle()) is ArrowStyle.Curve]
        assert len(edges) == cpdag.to_undirected().size()
        assert len(lines) == len(undirected) / 2
        (orange,) = (edge for edge in edges if same_color(edge.get_ec(), ACCENT_COLOR))
        assert orange in lines
    cpdag.add_edge("xray", "xray")
    with pytest.raises(ValueError, match="cycle"):
        plot_network(cpdag)


@pytest.mark.parametrize(
    "model",
    [
        BayesianNetworkEstimator(),
        NeuralBNUnderstudy(max_steps=5, random_state=0),
        AveragedNetworks(n_graphs=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_plot_posteriors_bar_widths_match_posteriors(asia, model):
    model.fit(asia.sample(200, random_state=0))
    evidence = pd.DataFrame({"smoke": ["YES"], "xray": "no", "dysp": None}, index=[7])
    expected = model.predict_proba(evidence).iloc[0]
    for row in evidence, evidence.iloc[0], evidence.iloc[0].to_dict():
        ax = plot_posteriors(model, row)
        widths = np.array([bar.get_width() for bar in get_patches(ax, Rectangle)])
        np.testing.assert_allclose(widths[1::2] / widths[::2], expected, atol=1e-6)
        assert get_highlighted_nodes(ax, model) == {"smoke", "xray"}
        assert f"{expected['bronc', 'yes']:.1%}" in get_texts(ax)


def test_plot_posteriors_highlights_only_variables_with_evidence(deterministic_chain):
    lenient = pickle.loads(pickle.dumps(deterministic_chain)).set_params(
        handle_unknown="ignore"
    )
    ax = plot_posteriors(lenient, {"a": "x", "b": "unknown", "c": " "})
    assert get_highlighted_nodes(ax, deterministic_chain) == {"a"}
    assert get_texts(ax).count("100%") == 2


def test_plot_posteriors_uses_context_without_drawing_it(asia):
    X = asia.sample(200, random_state=0)
    X["note"] = np.where(X["smoke"] == "yes", "cigars", "fresh air")
    model = NeuralBNUnderstudy(
        asia.dag_, context={"note": CountVectorizer()}, max_steps=5, random_state=0
    ).fit(X)
    evidence = {"note": "cigars", "xray": "no"}
    ax = plot_posteriors(model, evidence)
    assert get_highlighted_nodes(ax, model) == {"xray"}
    assert f"{model.query('bronc', evidence)['yes']:.1%}" in get_texts(ax)


@pytest.mark.parametrize(
    ("probability", "expected"),
    [
        (0, ["0%", "100%"]),
        (1e-300, ["1e-298%", "100\N{MINUS SIGN}1e-298%"]),
        (3.14e-9, ["3.1e-7%", "100\N{MINUS SIGN}3.1e-7%"]),
        (1e-6, ["0.0001%", "99.9999%"]),
        (1.2e-6, ["0.00012%", "99.99988%"]),
        (2e-4, ["0.02%", "99.98%"]),
        (0.0014, ["0.14%", "99.86%"]),
        (0.00999, ["1.0%", "99.0%"]),
        (0.5, ["50.0%", "50.0%"]),
    ],
)
def test_plot_posteriors_distinguishes_extreme_probabilities(probability, expected):
    cpts = {"a": {"x": probability, "y": 1 - probability}}
    ax = plot_posteriors(BayesianNetworkEstimator.from_tables(cpts))
    assert get_texts(ax)[2::2] == expected


def test_plot_posteriors_distinguishes_extreme_interval_bounds():
    X = pd.DataFrame({"a": ["x", "y"]})
    model = BayesianNetworkEstimator([], prior="k2").fit(X, sample_weight=[19, 1e7])
    rare, common = (
        np.array(re.findall(r"[\d.]+", text), float) / 100
        for text in get_texts(plot_posteriors(model, coverage=0.9))[2::2]
    )
    expected = np.array([2e-6, *stats.beta(20, 1e7).interval(0.9)])
    np.testing.assert_allclose(rare, expected, rtol=0.08)
    np.testing.assert_allclose(1 - common, expected[[0, 2, 1]], rtol=0.08)


@pytest.mark.parametrize("coverage", [None, 0.9])
def test_plot_posteriors_fits_extreme_labels_in_nodes(coverage):
    X = pd.DataFrame({"a": ["rare state", "common state"]})
    model = BayesianNetworkEstimator([], prior="k2").fit(X, sample_weight=[20, 1e14])
    ax = plot_posteriors(model, coverage=coverage)
    ax.figure.draw_without_rendering()
    (box,) = (box.get_window_extent() for box in get_patches(ax, FancyBboxPatch))
    extents = [text.get_window_extent() for text in ax.texts]
    assert "\N{MINUS SIGN}2.1e-11%" in "".join(get_texts(ax))
    assert all(box.count_contains(extent.corners()) == 4 for extent in extents)
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)


def test_plot_posteriors_interval_ends_at_one_if_evidence_is_impossible_in_a_draw():
    bars = np.array([[0.001, 0.002, 0.003, np.nan], [0.999, 0.998, 0.997, np.nan]])
    labels = list(map(_format_bar_text, *_summarize_draws(bars, 0.9)))
    assert labels == ["0.1% (0.1, 100)", "99.9% (99.7, 100)"]


def test_plot_agreement_does_not_round_small_error_to_zero():
    model, reference = (
        BayesianNetworkEstimator.from_tables({"a": {0: p, 1: 1 - p}}) for p in (1e-6, 0)
    )
    (entry,) = plot_agreement(model, reference, {}).get_legend().get_texts()
    assert entry.get_text() == "MAE 1e-06"


def test_plot_posteriors_merges_states_beyond_max_states():
    X = pd.DataFrame({"n": range(5)})
    model = BayesianNetworkEstimator(prior="mle").fit(X, sample_weight=[1, 3, 1, 4, 1])
    labels_shown = get_texts(plot_posteriors(model, max_states=3))
    assert labels_shown == ["n", "1", "30.0%", "3", "40.0%", "3 others", "30.0%"]
    assert "4" in get_texts(plot_posteriors(model, {"n": 4}, max_states=3))


def test_plot_agreement_matches_unobserved_states_by_label(asia):
    # As strings, the states sort in reverse order. No row has asia="yes".
    X = asia.sample(300, {"asia": "no"}, random_state=0).astype(str).iloc[:, ::-1]
    model = BayesianNetworkEstimator(asia.dag_).fit(X)
    evidence = {"smoke": "yes", "xray": "no"}
    expected = [
        (p, model.query(name, evidence).get(state, 0))
        for name in asia.states_
        if name not in evidence
        for state, p in asia.query(name, evidence).items()
    ]
    points = plot_agreement(model, asia, evidence).collections[0].get_offsets()
    np.testing.assert_allclose(points, expected, atol=1e-9)


def test_plot_agreement_legend_has_mae_of_each_model(asia):
    model = BayesianNetworkEstimator(asia.dag_).fit(asia.sample(100, random_state=0))
    ax = plot_agreement(model, asia, ax=plot_agreement(asia, asia, label="itself"))
    entries = [text.get_text() for text in ax.get_legend().get_texts()]
    assert entries == ["itself: MAE 0", f"MAE {sample_mae(model, asia):.3g}"]


@pytest.mark.parametrize("dtype", [str, "category"])
def test_plot_agreement_accepts_queries_impossible_under_model(asia, dtype):
    X = asia.sample(50, {"asia": "no"}, random_state=0).astype(dtype)
    model = BayesianNetworkEstimator(asia.dag_, prior="mle").fit(X)
    (entry,) = plot_agreement(model, asia).get_legend().get_texts()
    assert entry.get_text() == f"MAE {sample_mae(model, asia):.3g}"


def test_plot_agreement_passes_context_only_to_model_that_has_it():
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, size=(2, 200))
    X = np.column_stack([a, b, rng.normal(3 * b)])
    exact = BayesianNetworkEstimator([(0, 1)]).fit(X[:, :2])
    model = NeuralBNUnderstudy(
        [(0, 1)], context={2: StandardScaler()}, max_steps=5, random_state=0
    ).fit(X)
    expected = np.c_[exact.query(1, {0: 1}), model.query(1, {0: 1, 2: 4.5})]
    for evidence in {0: 1, 2: 4.5}, np.array([[1, np.nan, 4.5]]):
        points = plot_agreement(model, exact, evidence).collections[0].get_offsets()
        np.testing.assert_allclose(points, expected, atol=1e-6)
        assert get_highlighted_nodes(plot_posteriors(model, evidence), model) == {0}
    points = plot_agreement(exact, model, {0: 1, 2: 4.5}).collections[0].get_offsets()
    np.testing.assert_allclose(points, expected[:, ::-1], atol=1e-6)
    with pytest.raises(ValueError, match="Unknown variable 3"):
        plot_agreement(model, exact, {3: 4.5})


def test_plot_agreement_omits_impossible_rows(deterministic_chain):
    ax = plot_agreement(
        deterministic_chain,
        deterministic_chain,
        pd.DataFrame({"a": "x", "b": ["x", "y"]}),
    )
    assert ax.collections[0].get_offsets().tolist() == [[1, 1], [0, 0]]


def test_plots_do_not_parse_labels_as_mathtext():
    names = ["$\\oops$", "<b>&"]
    X = pd.DataFrame({names[0]: ["$5 to $10", "<5"], names[1]: ["a_b^c", "$$"]})
    model = BayesianNetworkEstimator([names]).fit(X)
    _, axes = plt.subplots(3)
    assert plot_network(model, ax=axes[0]) is axes[0]
    assert plot_posteriors(model, {names[0]: "<5"}, ax=axes[1]) is axes[1]
    for label in names:
        assert plot_agreement(model, model, label=label, ax=axes[2]) is axes[2]
    with mpl.rc_context({"svg.fonttype": "none"}):
        plt.savefig(svg := io.StringIO(), format="svg")
    for text in "$\\oops$", "$\\oops$: MAE 0", "&lt;b&gt;&amp;", "$5 to $10", "$$":
        assert f">{text}</text>" in svg.getvalue()


def test_plots_are_deterministic_and_preserve_global_state(asia):
    settings, dag = dict(mpl.rcParams), asia.dag_.copy()
    for plot in plot_network, plot_posteriors, lambda m: plot_agreement(m, m):
        first, second = (plot(asia).figure for _ in range(2))
        second = pickle.loads(pickle.dumps(second))
        images = io.BytesIO(), io.BytesIO()
        for figure, image in zip([first, second], images, strict=True):
            figure.savefig(image, format="raw", dpi=40)
        assert images[0].getvalue() == images[1].getvalue()
    assert dict(mpl.rcParams) == settings
    assert nx.utils.graphs_equal(asia.dag_, dag)


def test_plots_reject_invalid_input_before_creating_figure(asia, deterministic_chain):
    unfitted = BayesianNetworkEstimator()
    for plot in plot_network, plot_posteriors, lambda m: plot_agreement(m, asia):
        with pytest.raises(NotFittedError):
            plot(unfitted)
        with pytest.raises(TypeError, match="Expected a fitted network"):
            plot(StandardScaler().fit([[0]]))
    with pytest.raises(ValueError, match="cycle"):
        plot_network([("a", "b"), ("b", "a")])
    with pytest.raises(ValueError, match="no nodes"):
        plot_network([])
    with pytest.raises(ValueError, match=r"not in the graph: \('lung', 'smoke'\)"):
        plot_network(asia, highlight=[("lung", "smoke")])
    with pytest.raises(ValueError, match="Did you mean 'smoke'"):
        plot_posteriors(asia, {"smok": "yes"})
    with pytest.raises(ValueError, match="one row of evidence; got 2"):
        plot_posteriors(asia, asia.sample(2))
    with pytest.raises(ImpossibleEvidenceError):
        plot_posteriors(deterministic_chain, {"a": "x", "b": "y"})
    with pytest.raises(ValueError, match="none is a target"):
        plot_agreement(asia, asia, asia.sample(2))
    assert not plt.get_fignums()


def test_import_without_matplotlib_names_the_dependency():
    code = "import sys; sys.modules['matplotlib'] = None; import sknbn, sknbn.plot"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    )
    assert "sknbn.plot needs matplotlib" in result.stderr.splitlines()[-1]


def test_plot_network_edge_widths_match_edge_probabilities():
    X = make_network(6, random_state=0).sample(80, random_state=0)
    model = AveragedNetworks().fit(X)
    adjacency = (model.edge_probabilities_ + model.edge_probabilities_.T).to_numpy()
    adjacency = np.sort(adjacency[np.triu_indices(6, 1)])
    for min_probability in 0, 0.5:
        arrows = get_patches(
            plot_network(model, min_probability=min_probability), FancyArrowPatch
        )
        widths = np.sort([arrow.thickness for arrow in arrows])
        np.testing.assert_allclose(widths, 3 * adjacency[adjacency > min_probability])


def test_plot_network_draws_ambiguous_and_cyclic_edges_undirected():
    model = AveragedNetworks([[]]).fit(pd.DataFrame([[0] * 4], columns=[*"abcd"]))
    edges = model.edge_probabilities_
    edges.loc["a", "b"], edges.loc["b", "c"], edges.loc["c", "a"] = 0.7, 0.6, 0.5
    edges.loc["c", "d"], edges.loc["d", "c"], edges.loc["a", "d"] = 0.5, 0.4, 0.1
    drawn = get_patches(plot_network(model, highlight=[("d", "a")]), FancyArrowPatch)
    has_arrowhead = {
        round(line.thickness / 3, 1): line.get_arrowstyle().arrow == "-|>"
        for line in drawn
    }
    assert has_arrowhead == {0.7: True, 0.6: True, 0.5: False, 0.9: False, 0.1: True}


def test_plot_posteriors_shows_credible_intervals():
    X = pd.DataFrame({"a": ["x"] * 30 + ["y"] * 6 + ["z"] * 4, "b": [0, 1] * 20})
    model = BayesianNetworkEstimator([], prior="k2").fit(X)
    ax = plot_posteriors(model, {"b": 0}, coverage=0.9, max_states=2)
    labels = get_texts(ax)
    # The other two states together are Beta(12, 31).
    labels_shown = re.findall(r"[\d.]+", labels[labels.index("2 others") + 1])
    expected = 100 * np.array([12 / 43, *stats.beta(12, 31).interval(0.9)])
    np.testing.assert_allclose(np.array(labels_shown, float), expected, atol=1)
    plain = plot_posteriors(model, {"b": 0}, max_states=2)
    assert len(get_patches(ax, Rectangle)) == len(get_patches(plain, Rectangle)) + 2 * 3
    with pytest.raises(ValueError, match="no counts"):
        plot_posteriors(make_network(2), coverage=0.9)
