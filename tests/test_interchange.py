"""Conversion to and from pgmpy, and network files of other programs."""

import gzip
import itertools
import random
import re
import string
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from network_files import (
    AGRUM,
    BIF,
    NET,
    TEXTS,
    XDSL,
    XDSL_CANONICAL_NODES,
    XMLBIF,
    read_mutated_file,
)
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    load_benchmark_network,
    make_network_from_tables,
    random_tables,
)
from pandas.testing import assert_frame_equal

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import make_network

SUFFIXES = list(TEXTS)


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, *changes, **options):
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        data = text if isinstance(text, bytes) else text.encode()
        (path := tmp_path / f"network{suffix}").write_bytes(data)
        return BayesianNetworkEstimator.read(path, **options)

    return read


def assert_same_tables(model, other, atol=0.0):
    """Compare by name and label, whatever the order of the variables."""
    assert model.states_ == other.states_
    tables = other.cpts_
    ordered = BayesianNetworkEstimator.from_tables(
        {v: tables[v] for v in model.states_}
    )
    for actual, expected in zip(
        model.cpts_.values(), ordered.cpts_.values(), strict=True
    ):
        assert_frame_equal(actual, expected, rtol=0, atol=atol)


def make_relabeled_network(labels, names=None, seed=0):
    """A random network whose variables each have some of these labels."""
    model = make_network(6, n_states=(2, 3), n_parents=3, random_state=seed)
    rng, old = np.random.default_rng(seed), list(model.states_)
    new = dict(zip(old, names or old, strict=True))
    states = {v: rng.permutation(labels).tolist() for v in old}
    tables = {}
    for v, table in model.cpts_.items():
        for level in filter(None, table.index.names):
            table = table.rename(states[level].__getitem__, level=level)
        table = table.rename(columns=states[v].__getitem__)
        tables[new[v]] = table.rename_axis([new.get(x) for x in table.index.names])
    order = rng.permutation(list(tables)).tolist()
    return BayesianNetworkEstimator.from_tables({v: tables[v] for v in order})


@given(random_tables())
def test_to_pgmpy_round_trips(tables):
    assignments, joint = enumerate_joint(tables)
    external_model = make_network_from_tables(tables).to_pgmpy()
    mpe = assignments.iloc[joint.argmax()].to_dict()
    assert external_model.get_state_probability(mpe) == pytest.approx(joint.max())
    round_tripped = BayesianNetworkEstimator.from_pgmpy(external_model)
    assert_allclose(round_tripped.query(list(tables)), joint)


ROWS = "(yes) 0.9, 0.1;\n  (no) 0.3, 0.7;"
TYPE = "{ wet, dry };"
UNUSUAL_FILES = {
    "default row": (".bif", BIF, ROWS, "default 0.3, 0.7; (yes) 0.9, 0.1;"),
    "default last": (".bif", BIF, "(no)", "default", "table", "default"),
    "rows out of order": (".bif", BIF, ROWS, "(no) .3 .7; (yes) 9e-1 1E-1;"),
    "whole table": (".bif", BIF, ROWS, "table 0.9 0.3 0.1 0.7;"),
    "no final newline": (".bif", BIF.rstrip()),
    "space after brace": (".bif", BIF, "}\n", "} \n"),
    "one line": (".bif", re.sub(r"\s*([^\w\s.])\s*", r"\1", BIF)),
    "properties": (".bif", BIF, "{\n", "{ property it's 5\" at http://a {b};\n"),
    "quoted property": (".bif", BIF, TYPE, TYPE + ' property "a; type b" ;'),
    "comments": (
        ".bif",
        BIF,
        "0.9,",
        "0.9, /* 0.5; } */",
        "(no)",
        "// (no) 1, 0;\n(no)",
    ),
    "names that differ in case": (".bif", BIF, "grass", "Rain"),
    "keywords as labels": (".bif", BIF, "dry", "property", "no", "default"),
    "JavaBayes": (".bif", BIF, ",", "", "| rain", '"rain"', "grass", '"a (b)"'),
    "labels with spaces": (".bif", BIF, "no", "not at all"),
    "labels with semicolons": (".bif", BIF, "no", "[0;1["),
    "tables first": (".bif", BIF[BIF.index("prob") :] + BIF[: BIF.index("prob")]),
    "Windows": (".bif", "\ufeff" + BIF, "\n", "\r\n"),
    "row comments": (
        ".net",
        NET,
        "0.1)",
        "0.1) % rain=yes (0 1);",
        ";\n}",
        "; % no\n}",
    ),
    "old Mac": (".net", NET, "0.1)", "0.1) % rain=yes", "\n", "\r"),
    "commented states": (".net", NET, "  states", '% states = ("no" "yes");\nstates'),
    "space in a label": (".net", NET, "dry", "very dry"),
    "unicode label": (".net", NET, "dry", "séché"),
    "symbols in a label": (".net", NET, "dry", r"<5%; (a) \"b\" }"),
    "unquoted labels": (".net", NET, '"wet" "dry"', "wet [0;5%[ ", '"', ""),
    "weights": (".net", NET, "0.2 0.8", "1 4", "0.3 0.7", "30 70"),
    "flat data": (".net", NET, "0.1)", "0.1", "(0.3", "0.3", "(rain)", "(rain |)"),
    "attributes": (".net", NET, "  data", 'experience = (9 9); a = "};"; data'),
    "discrete nodes": (".net", NET, "node ", "discrete node "),
    "class": (
        ".net",
        NET + "} % lawn",
        "net { node_size = (80 40); }",
        "class a { b = ();",
    ),
    "free text": (".xmlbif", XMLBIF, "</VAR", "<PROPERTY>a note</PROPERTY></VAR"),
    "pyAgrum's suffix": (".bifxml", XMLBIF, "<OUTCOME>", "<!-- a --><OUTCOME> "),
    "Weka": (".xml", XMLBIF, "<BIF ", "<!DOCTYPE BIF [<!ELEMENT BIF ANY>]><BIF "),
    "XMLBIF as .bif": (".bif", XMLBIF),
    "XDSL as .xml": (".xml", XDSL),
    "Latin-1": (
        ".xdsl",
        XDSL.encode(),
        b"UTF-8",
        b"ISO-8859-1",
        b"dry",
        b"s\xe9ch\xe9",
    ),
    "UTF-16": (".xdsl", XDSL.replace("UTF-8", "UTF-16").encode("utf-16")),
    "compressed": (".NET.gz", gzip.compress(NET.encode())),
}


@pytest.mark.parametrize("case", UNUSUAL_FILES)
def test_read_accepts_unusual_syntax(case, read):
    probabilities = read(*UNUSUAL_FILES[case]).predict_proba({}).iloc[0]
    assert_allclose(probabilities, [0.2, 0.8, 0.42, 0.58])
    assert probabilities.index.get_level_values("state")[[0, 2]].tolist() == [
        "yes",
        "wet",
    ]


def test_read_accepts_pyagrum_net_layout(read):
    assert read(".net", AGRUM).states_ == {"% rain": ["%y", '"n'], "a|b": [");", "d"]}
    assert read(".net", AGRUM).query("a|b")[");"] == pytest.approx(0.42)


def test_read_preserves_special_characters_in_labels(read):
    def read_label(case):
        return list(read(*UNUSUAL_FILES[case]).states_.values())[1][1]

    assert read_label("symbols in a label") == '<5%; (a) "b" }'
    assert read_label("unquoted labels") == "[0;5%["
    assert read_label("Latin-1") == read_label("unicode label") == "séché"
    child = load_benchmark_network("child")
    evidence = {"XrayReport": "Asy/Patchy", "LowerBodyO2": "<5", "RUQO2": "12+"}
    assert "Asy/Patch" in child.query("ChestXray", evidence).index


@pytest.mark.parametrize(
    ("attributes", "labels"),
    [
        (
            "subtype = interval; state_values = (0 5 infinity);",
            ["0 - 5", "5 - infinity"],
        ),
        ("subtype = number; state_values = (1 2.5);", ["1", "2.5"]),
        ("subtype = boolean;", ["false", "true"]),
        ("", ["0", "1"]),
    ],
)
def test_read_names_unlabeled_hugin_states(attributes, labels, read):
    model = read(".net", NET, '("wet" "dry");', '("" ""); ' + attributes)
    assert model.states_["grass"] == labels


def test_read_expands_deterministic_and_noisy_max_nodes(read):
    tables = read(".xdsl", XDSL_CANONICAL_NODES).cpts_
    assert tables["hose"]["on"].to_dict() == {"yes": 0, "no": 1}
    # The strengths make "off" the hose's active state. With rain too, there is no mud
    # with probability 0.2 * 0.5 * 0.9, and none deep with 0.5 * 0.9 * 1.
    assert_allclose(tables["mud"].loc["yes", "off"], [0.55, 0.36, 0.09])
    assert_allclose(tables["mud"].loc["no", "on"], [0, 0.1, 0.9])


def test_read_keeps_noisy_max_with_many_parents(read):
    states, causes = '<state id="yes"/><state id="no"/>', [f"c{i}" for i in range(40)]
    roots = "".join(
        f'<cpt id="{name}">{states}<probabilities>.1 .9</probabilities></cpt>'
        for name in causes
    )
    effect = (
        f'<noisymax id="y">{states}<parents>{" ".join(causes)}</parents>'
        f"<strengths>{'0 1 ' * 40}</strengths>"
        f"<parameters>{'.5 .5 0 1 ' * 40} 0 1</parameters></noisymax>"
    )
    model = read(".xdsl", f"<smile><nodes>{roots}{effect}</nodes></smile>")
    assert model.query("y")["no"] == pytest.approx(0.95**40)


def test_read_uses_row_order_of_writing_program(read):
    third_node = (
        '<cpt id="c"><state id="c0"/><state id="c1"/><parents>rain grass</parents>'
        "<probabilities>.1 .9 .2 .8 .3 .7 .4 .6</probabilities></cpt></nodes>"
        '<extensions><genie app="GeNIe 4"/></extensions>'
    )
    text, row = XDSL.replace("</nodes>", third_node), {"rain": "yes", "grass": "dry"}
    assert read(".xdsl", text).query("c", row)["c0"] == pytest.approx(0.2)
    for version in "1.17.0", "1.17.2", "2.3.2", "3.0.0", "3.3.1", "3.5.0":
        agrum_model = read(".xdsl", text, "GeNIe 4", f"aGrUM {version}")
        assert agrum_model.query("c", row)["c0"] == pytest.approx(0.3)
    for version in "1.2.0", "3.10.0", "9.0", "":
        with pytest.raises(ValueError, match=r"1\.17 to 3\.5 order.*\.bifxml"):
            read(".xdsl", text, "GeNIe 4", f"aGrUM {version}")
    table_entry = "probability (c | rain, grass) { table .1 .2 .3 .4 .9 .8 .7 .6; }"
    model = read(
        ".bif", BIF + "variable c { type discrete [2] {c0, c1}; }" + table_entry
    )
    assert model.query("c", row)["c0"] == pytest.approx(0.2)


def test_read_names_xdsl_states_without_ids(read):
    model = read(".xdsl", XDSL, ' id="yes"', "", ' id="no"', "", '"dry"', '""')
    assert model.states_ == {"rain": ["State0", "State1"], "grass": ["wet", "State1"]}
    assert model.query("grass")["wet"] == pytest.approx(0.42)


def test_read_accepts_oobn_without_instances(read, tmp_path):
    header = 'class lawn\n{\n inputs = (rain);\n outputs = ();\n HR_Desc = "a; b";'
    text = NET.replace("net { node_size = (80 40); }", header) + "} % class lawn"
    model = read(".oobn", text)
    assert_same_tables(model, read(".net", NET))
    with pytest.raises(ValueError, match="'hose' is an instance of another class"):
        read(".oobn", text, "node grass", "instance hose : Hose (;) {}\nnode grass")
    with pytest.raises(ValueError, match=r"suffix must be one of .* got '\.oobn'"):
        model.write(tmp_path / "lawn.oobn")


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        *((".bif", x) for x in ["marital-status", "Petal.Width", "ok?", "1b"]),
        *((".net", x) for x in ["class", "decision", "utility", "discrete", "NaN"]),
        *((".net", x) for x in ["continuous", "instance", "node", "Petal.Width"]),
    ],
)
def test_write_rejects_names_that_other_programs_cannot_read(suffix, name, tmp_path):
    tables = {x: {"a-b": 0.5, "c.d": 0.5} for x in (name, "Class", "class_")}
    model = BayesianNetworkEstimator.from_tables(tables)
    with pytest.raises(ValueError, match=rf"labels '{re.escape(name)}' so.*\.xmlbif"):
        model.write(tmp_path / f"network{suffix}")
    model.write(path := tmp_path / "network.xmlbif")
    assert_same_tables(model, BayesianNetworkEstimator.read(path))


def test_read_uses_encoding(read):
    data = NET.replace("dry", "séché").encode("latin-1")
    with pytest.raises(ValueError, match=r"Line 6 is not in utf-8.*encoding="):
        read(".net", data)
    assert read(".net", data, encoding="latin-1").states_["grass"][1] == "séché"


NESTED_ENTITIES = '<!DOCTYPE BIF [<!ENTITY a "ha"><!ENTITY b "&a;&a;">]><BIF '
INVALID_FILES = {
    "Line 13: Expected a number, but found 'O.1'": (".bif", BIF, "0.1", "O.1"),
    r"Line 13: Expected a number.*'\(no\)'": (".bif", BIF, "0.1;\n", "0.1"),
    "Line 6: Expected 'network' or.*'varible": (".bif", BIF, "variable g", "varible g"),
    r"Line 14: P\(grass \| rain='nay'\) has the unk": (".bif", BIF, "(no)", "(nay)"),
    r"Line 14: P\(grass \| rain='yes'\) is given twice": (".bif", BIF, "(no)", "(yes)"),
    r"Line 12: P\(grass \| rain='no'\) is not given": (".bif", BIF, "(no)", "//"),
    "Line 14: .* needs 2 numbers; it has 4": (".bif", BIF, "0.3, 0.7", "0,3, 0,7"),
    r"P\(grass \| rain='no'\) is .* sums to 0.9": (".bif", BIF, "0.7", "0.6"),
    "Line 4: 'rain' should have 3 states": (".bif", BIF, "[ 2 ]", "[ 3 ]"),
    "unknown variable 'Rain'. Did you mean 'rain'": (".bif", BIF, "| rain", "| Rain"),
    "'rain' is continuous": (".bif", BIF, "discrete", "continuous"),
    "'rain' is declared twice": (".bif", BIF, "variable grass", "variable rain"),
    "'yes' comes twice": (".bif", BIF, "yes, no", "yes, yes"),
    "no table for 'grass'": (".bif", BIF[: BIF.index("probability ( g")]),
    "at least one variable": (".bif", ""),
    "cycle": (".net", NET, "(rain)", "(rain | grass)", "0.2 0.8", "1 1 1 1"),
    "Line 13: Expected a number": (".net", NET, "0.7", "x"),
    "Line 11: .* has 3 entries, .* need 4": (".net", NET, "0.7", ""),
    "sums to 0": (".net", NET, "0.2 0.8", "0 0"),
    r"is \[-1.0, 2.0\]": (".net", NET, "0.2 0.8", "-1 2"),
    "sums to nan": (".net", NET, "0.2", "nan"),
    "'rain' is a decision": (".net", NET, "node rain", "decision rain"),
    "'grass' is a utility": (".net", NET, "node grass", "utility grass"),
    "'rain' is a continuous node": (".net", NET, "node ", "continuous node "),
    "'rain' has expressions": (".net", NET, "data = (0.2", "model_data = (0.2"),
    "pyAgrum writes a label with a space": (
        ".net",
        NET,
        '"dry"',
        "very dry",
        "node_size",
        'software = "aGrUM"; a',
    ),
    "The network has time slices": (".net", NET + "temporal (a = rain);"),
    "Line 3: 'rain' is a decision node": (".xml", XMLBIF, "nature", "decision"),
    "Line 5: This is not valid XML": (".xml", XMLBIF, "dry", "<5"),
    "<outcome> should hold text, but holds <b>": (".xml", XMLBIF, "dry", "a<b>c</b>"),
    "entity 'a' is not expanded": (
        ".xml",
        XMLBIF,
        "<BIF ",
        NESTED_ENTITIES,
        "dry",
        "&b;",
    ),
    "nested over 100 deep": (".xml", "<a>" * 10_000),
    "root element .* got 'html'": (".xml", "<html/>"),
    "Line 1: unknown encoding": (".xdsl", XDSL, "UTF-8", "UTF-9"),
    "time slices": (".xdsl", XDSL, "</nodes>", '</nodes><dynamic numslices="5"/>'),
    "Line 3: 'rain' is a decision,": (".xdsl", XDSL, "cpt", "decision"),
    "'rain' is a continuous equation": (".xdsl", XDSL, "cpt", "equation"),
    "'mud' is a noisyadder node": (
        ".xdsl",
        XDSL_CANONICAL_NODES,
        "noisymax",
        "noisyadder",
    ),
    "'hose' results in 'of'": (".xdsl", XDSL_CANONICAL_NODES, "off on<", "of on<"),
    "strengths of 'mud'": (".xdsl", XDSL_CANONICAL_NODES, "0 1 1 0", "0 1 1 1"),
    "ended before": (".net.gz", gzip.compress(NET.encode())[:-20]),
    "Not a gzipped file": (".net.gz", NET),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_read_error_names_cause(message, read):
    with pytest.raises(ValueError, match=f"Cannot read .*{message}"):
        read(*INVALID_FILES[message])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_rejects_truncated_file(suffix, read):
    text = TEXTS[suffix].rstrip()
    for end in range(len(text) - 1, 0, -3):
        with pytest.raises(ValueError, match="Cannot read"):
            read(suffix, text[:end])


def test_read_enforces_size_limits(read):
    with pytest.raises(ValueError, match=r"over 1000 bytes.*max_bytes"):
        read(".bif.gz", gzip.compress(b" " * 10**6), max_bytes=1000)
    names = [f"x{i}" for i in range(41)]
    text = "".join(f"variable {x} {{ type discrete [2] {{a, b}}; }}" for x in names)
    for n_parents, message in (23, "over 64 MiB.*max_bytes"), (40, "fewer parents"):
        family = " ".join(names[: n_parents + 1])
        with pytest.raises(ValueError, match=message):
            read(".bif", text + f"probability ({family}) {{ default 0.5, 0.5; }}")


@pytest.mark.parametrize("token", ["(", "/* ", '"', '\\"', "property ", "states = (a "])
def test_read_rejects_repeated_tokens_without_backtracking(token, read):
    for suffix, prefix_end in (".bif", "table"), (".net", "0.2"), (".net", "states"):
        text = TEXTS[suffix]
        with pytest.raises(ValueError, match="Cannot read"):
            read(suffix, text[: text.index(prefix_end)] + token * 100_000)


def test_read_mutated_file_returns_network_or_value_error(tmp_path):
    models = [read_mutated_file(tmp_path, random.Random(seed)) for seed in range(800)]
    assert 25 < sum(model is not None for model in models) < 400


def test_read_and_write_import_neither_pgmpy_nor_matplotlib(tmp_path):
    script = f"""
import sys, sknbn.datasets
for suffix in {SUFFIXES}:
    sknbn.datasets.load_asia().write("asia" + suffix)
    sknbn.BayesianNetworkEstimator.read("asia" + suffix)
assert not {{"pgmpy", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".bifxml", ".xml", ".XDSL.gz"])
def test_write_preserves_full_precision(suffix, tmp_path):
    tables = make_relabeled_network(["a", "b", "c"]).cpts_ | {
        "rare": {"yes": 1e-300, "no": 1},
        "constant": {"rare": {...: {"only": 1}}},
    }
    model = BayesianNetworkEstimator.from_tables(tables)
    model.write(path := tmp_path / f"network{suffix}")
    assert list(tmp_path.iterdir()) == [path]
    assert_same_tables(model, BayesianNetworkEstimator.read(path))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "labels", [["very  low", "a,b", "é", '<"&>'], [2, -1], [True, False]], ids=str
)
def test_write_round_trips_labels_as_text_or_raises(suffix, labels, tmp_path):
    X = pd.DataFrame({"x": pd.Categorical(labels, labels)})
    model, path = BayesianNetworkEstimator([]).fit(X), tmp_path / f"network{suffix}"
    if "a,b" in labels and suffix in (".bif", ".net"):
        path.write_text("earlier")
        with pytest.raises(ValueError, match=r"'é'.*Write it as \.xmlbif"):
            model.write(path)
        assert path.read_text() == "earlier"
    else:
        model.write(path)
        assert BayesianNetworkEstimator.read(path).states_ == {"x": [*map(str, labels)]}


@pytest.mark.parametrize(
    ("table", "message"), [({1: 0.5, "1": 0.5}, "both '1'"), ({"\0": 1}, "use save")]
)
def test_write_rejects_labels_unsupported_by_all_formats(table, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        BayesianNetworkEstimator.from_tables({"x": table}).write(tmp_path / "x.xmlbif")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_gives_nodes_disjoint_positions(suffix, tmp_path):
    tables = make_network(30, random_state=0).cpts_ | {"lone": {"a": 1}}
    BayesianNetworkEstimator.from_tables(tables).write(path := tmp_path / f"x{suffix}")
    matches = re.findall(r"position\W+(\d+)\W+(\d+)", path.read_text())
    assert len(positions := np.array(matches, int)) == 31
    assert all(
        (abs(a - b) >= [100, 40]).any() for a, b in itertools.combinations(positions, 2)
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_and_read_interoperate_with_pgmpy(suffix, tmp_path):
    from pgmpy import readwrite

    model, kind = make_relabeled_network(["a", "b", "c"]), suffix[1:].upper()
    model.write(path := tmp_path / f"network{suffix}")
    external_model = getattr(readwrite, f"{kind}Reader")(str(path)).get_model()
    assert_same_tables(
        model, BayesianNetworkEstimator.from_pgmpy(external_model), 1e-12
    )
    getattr(readwrite, f"{kind}Writer")(model.to_pgmpy()).write(str(path))
    assert_same_tables(model, BayesianNetworkEstimator.read(path), 1e-7)


@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("suffix", "labels", "names"),
    [
        (".bif", ["1", "_a", "True", "01", "node"], ["a", "A", "_", "node", "b1", "c"]),
        (".net", ["<5", "12+", "a,b", "5%", "(a)", "[0;1[", "0.5"], None),
        (".bifxml", ["very low", "é", "a,b", '"', "a/b", "1"], [*"é1+?", "a b", "a.b"]),
    ],
)
def test_write_and_read_interoperate_with_pyagrum(
    suffix, labels, names, seed, tmp_path
):
    gum = pytest.importorskip("pyagrum")
    model = make_relabeled_network(labels, names, seed)
    model.write(path := tmp_path / f"network{suffix}")
    external_model = gum.loadBN(str(path))
    for name, table in model.cpts_.items():
        assert list(external_model.variable(name).labels()) == model.states_[name]
        axes = [name, *filter(None, table.index.names[::-1])]
        assert_allclose(
            external_model.cpt(name).reorganize(axes).toarray().ravel(),
            table.stack(),
            1e-6,
        )
    gum.saveBN(external_model, str(path))
    assert_same_tables(model, BayesianNetworkEstimator.read(path), 1e-6)


def write_with_pyagrum(model, path):
    """Have pyAgrum build a network and write it, whatever its names and labels."""
    gum = pytest.importorskip("pyagrum")
    external_model = gum.BayesNet()
    for name, labels in model.states_.items():
        external_model.add(gum.LabelizedVariable(name, "", labels))
    for name, table in model.cpts_.items():
        for parent in filter(None, table.index.names[::-1]):
            external_model.addArc(parent, name)
        external_model.cpt(name).fillWith(table.to_numpy().ravel().tolist())
    gum.saveBN(external_model, str(path))
    return path


SYMBOLS = [
    shape.format(symbol)
    for symbol in [*string.punctuation, ");", "//", "/*", "é"]
    for shape in ("{}", "{}a", "a{}b", "a{}")
]


@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
@pytest.mark.parametrize("suffix", [".net", ".bifxml"])
def test_read_accepts_any_symbol_from_pyagrum(suffix, tmp_path):
    texts = [x for x in SYMBOLS if suffix == ".net" or not {"<", "&"} & set(x)]
    for seed in range(40):
        rng = random.Random(seed)
        names = [
            *rng.sample([x for x in texts if x != "|"], 3),
            "|",
            "age (years)",
            "% fat",
        ]
        rng.shuffle(names)
        model = make_relabeled_network(texts, names, seed)
        path = write_with_pyagrum(model, tmp_path / f"network{suffix}")
        assert_same_tables(model, BayesianNetworkEstimator.read(path), 1e-6)


@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
@pytest.mark.parametrize(
    ("suffix", "labels", "message", "escaped_labels"),
    [
        (".net", ["very low", "b"], "label with a space", ['"very low"', "b"]),
        (".net", ["a b", "a c"], "label with a space", ['"a b"', '"a c"']),
        (".bifxml", ["<5", "R&D"], "pyAgrum does not escape", ["&lt;5", "R&amp;D"]),
    ],
)
def test_read_rejects_unescaped_pyagrum_labels_with_remedy(
    suffix, labels, message, escaped_labels, tmp_path
):
    def write_network(labels):
        rows = {label: {"p": 0.5, "q": 0.5} for label in labels}
        tables = {"x": dict.fromkeys(labels, 0.5), "y": {"x": rows}}
        model = BayesianNetworkEstimator.from_tables(tables)
        return write_with_pyagrum(model, tmp_path / f"network{suffix}")

    with pytest.raises(ValueError, match=message):
        BayesianNetworkEstimator.read(write_network(labels))
    assert (
        BayesianNetworkEstimator.read(write_network(escaped_labels)).states_["x"]
        == labels
    )


def test_write_rejects_unknown_suffix(asia, tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean '\.xdsl'"):
        asia.write(tmp_path / "asia.dsl")
