"""Small network files, and a fuzzer that mutates them.

Run as ``python tests/network_files.py SECONDS`` to fuzz for longer than the tests do.
"""

import gzip
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from sknbn import BayesianNetworkEstimator

# In each, P(rain = yes) is 0.2, and P(grass = wet) is 0.2 * 0.9 + 0.8 * 0.3 = 0.42.
BIF = """\
network lawn {
}
variable rain {
  type discrete [ 2 ] { yes, no };
}
variable grass {
  type discrete [ 2 ] { wet, dry };
}
probability ( rain ) {
  table 0.2, 0.8;
}
probability ( grass | rain ) {
  (yes) 0.9, 0.1;
  (no) 0.3, 0.7;
}
"""
NET = """\
net { node_size = (80 40); }
node rain {
  states = ("yes" "no");
}
node grass {
  states = ("wet" "dry");
}
potential (rain) {
  data = (0.2 0.8);
}
potential (grass | rain) {
  data = ((0.9 0.1)
          (0.3 0.7));
}
"""
AGRUM = """\
net { software = "aGrUM 3.3.1"; }
node % rain {
   states = (%y "n );
   label = "% rain";
   ID = "% rain";
}
node a|b {
   states = (); d );
   label = "a|b";
   ID = "a|b";
}
potential (% rain) {
   data = (  0.2 0.8);
}
potential ( a|b | % rain   ) {
   data = ((0.9 0.1) (0.3 0.7));
}
"""
XMLBIF = """\
<?xml version="1.0"?>
<BIF VERSION="0.3"><NETWORK><NAME>lawn</NAME>
<VARIABLE TYPE="nature"><NAME>rain</NAME>
<OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<VARIABLE><NAME>grass</NAME><OUTCOME>wet</OUTCOME><OUTCOME>dry</OUTCOME></VARIABLE>
<DEFINITION><FOR>rain</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>grass</FOR><GIVEN>rain</GIVEN><TABLE>0.9 0.1 0.3 0.7</TABLE>
</DEFINITION></NETWORK></BIF>
"""
XDSL = """\
<?xml version="1.0" encoding="UTF-8"?>
<smile version="1.0" id="lawn"><nodes>
<cpt id="rain"><state id="yes"/><state id="no"/>
<probabilities>0.2 0.8</probabilities></cpt>
<cpt id="grass"><state id="wet"/><state id="dry"/><parents>rain</parents>
<probabilities>0.9 0.1 0.3 0.7</probabilities></cpt>
</nodes></smile>
"""
XDSL_CANONICAL_NODES = XDSL.replace(
    "</nodes>",
    """\
<deterministic id="hose"><state id="on"/><state id="off"/><parents>rain</parents>
<resultingstates>off on</resultingstates></deterministic>
<noisymax id="mud"><state id="deep"/><state id="thin"/><state id="none"/>
<parents>rain hose</parents><strengths>0 1 1 0</strengths>
<parameters>0.5 0.3 0.2  0 0 1  0.1 0.4 0.5  0 0 1  0 0.1 0.9</parameters></noisymax>
</nodes>""",
)
TEXTS = {".bif": BIF, ".net": NET, ".xmlbif": XMLBIF, ".xdsl": XDSL}

SEED_FILES = [
    *TEXTS.items(),
    (".xdsl", XDSL_CANONICAL_NODES),
    (".net", AGRUM),
    (".bif", BIF.replace("(no)", "/* else */ property a = b; default")),
    (".bif", BIF.replace("rain", '"the rain"').replace(",", "")),
    (".net", "class lawn { inputs = (); " + NET.partition("\n")[2] + "}"),
    (".net", NET.replace('"', "").replace(";", "; % a comment")),
]
FUZZ_TOKENS = [
    *'(){}[]|,;="%<>&/\\\n\0é-',
    *["/*", "*/", "//", "nan", "inf", "-1", "0", "1e999", "1e308", "9" * 5000, "²"],
    *["default", "table", "property", "class", "discrete", "utility", "subtype"],
    *['<!DOCTYPE a [<!ENTITY b "c">]>', "&b;", "<![CDATA[", "<!--", "<a>", "utf-16"],
]


def mutate_text(text, rng):
    """Drop, repeat, swap or replace a few of a file's tokens."""
    tokens = re.findall(r"<[^>]*>(?=\n)|[\w.]+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(tokens) + 1)
        run = tokens[start : (end := start + rng.choice([0, 1, 1, 1, 3, 20]))]
        tokens[start:end] = rng.choice(
            [
                [],
                run * 2,
                run * rng.choice([3, 50, 2000]),
                run[::-1],
                rng.choices(tokens, k=len(run) or 1) if tokens else [],
                [rng.choice(FUZZ_TOKENS)],
                [rng.choice(FUZZ_TOKENS) * rng.choice([2, 200])],
            ]
        )
    return "".join(tokens).encode()


def read_mutated_file(directory, rng, seed_files=SEED_FILES):
    """Read one mutated file. Return its network, or None after a `ValueError`."""
    suffix, text = rng.choice(seed_files)
    data = mutate_text(text, rng)
    if rng.random() < 0.05:
        suffix, data = suffix + ".gz", gzip.compress(data, mtime=0)
    if data and rng.random() < 0.1:
        offset = rng.randrange(len(data))
        data = data[:offset] + rng.choice([b"", rng.randbytes(1) + data[offset + 1 :]])
    (path := Path(directory, "mutant" + suffix)).write_bytes(data)
    try:
        model = BayesianNetworkEstimator.read(path)
    except ValueError:
        return None
    model.network_.validate()
    return model


if __name__ == "__main__":
    seconds, *extra_paths = sys.argv[1:]
    seed_files = SEED_FILES + [
        (Path(x).suffix, Path(x).read_text("latin-1")) for x in extra_paths
    ]
    end, n_files, n_read, max_seconds = time.monotonic() + float(seconds), 0, 0, 0.0
    with tempfile.TemporaryDirectory() as directory:
        while time.monotonic() < end:
            start, n_files = time.process_time(), n_files + 1
            n_read += (
                read_mutated_file(directory, random.Random(n_files), seed_files)
                is not None
            )
            max_seconds = max(max_seconds, time.process_time() - start)
    print(f"{n_files:,} files, {n_read:,} read; the slowest took {max_seconds:.3f} s")
