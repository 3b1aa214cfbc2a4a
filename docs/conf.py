"""Sphinx settings. Build with ``sphinx-build -W --keep-going docs docs/_build``."""

import re
from functools import partial
from importlib.metadata import version as installed_version

from sphinx_gallery.sorting import ExplicitOrder

project = "sknbn"
release = installed_version(project)

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
smartquotes = False

# In a docstring, `name` links to the object if there is one, and is plain code if not.
default_role = "py:obj"
# The docstrings give the types in words.
autodoc_typehints = "none"
# Most methods come from private bases.
autodoc_default_options = {"members": True, "inherited-members": "BaseException"}
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

examples = [
    "quickstart",
    "diagnosis",
    "expert",
    "wrong_graph",
    "titanic",
    "causal",
    "grid_search",
    "wisconsin",
    "strategies",
    "dense",
]
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "within_subsection_order": ExplicitOrder(
        [*(f"plot_{e}.py" for e in examples), "*"]
    ),
    "download_all_examples": False,
    "capture_repr": (),
    "image_srcset": ["2x"],
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_show_copyright = False
html_show_sourcelink = False
html_theme_options = {
    "navbar_center": [],
    # Elsewhere the code needs the room.
    "secondary_sidebar_items": {"api": ["page-toc"], "generated/*": ["page-toc"]},
}


def skip_scikit_learn(app, what, name, member, skip, options):
    """Leave out scikit-learn's own methods, whose docstrings link into its manual."""
    return str(getattr(member, "__module__", "")).startswith("sklearn.") or None


def clean_source(app, page, source):
    """Drop the module from an object's title, and the blank line after a doctest."""
    source[0] = re.sub(r"\Asknbn\.(\w+\.)?|\n(?=\n```$)", "", source[0], flags=re.M)


def show_all_pages(app, page, template, context, doctree):
    """Start the sidebar at the root; the theme would put every page in the header."""
    for name in "generate_toctree_html", "suppress_sidebar_toctree":
        context[name] = partial(context[name], startdepth=0)


def setup(app):
    """Connect the hooks above, the last after the theme's own."""
    app.connect("autodoc-skip-member", skip_scikit_learn)
    app.connect("source-read", clean_source)
    app.connect("html-page-context", show_all_pages, priority=900)
