"""Sphinx's settings, for `make docs`. The pages are plain Markdown, with nothing of Sphinx in them."""

import re

project = html_title = "conveyor-pg"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4

# The source is the whole repository, because pages link to the changelog and to examples.
include_patterns = ["docs/**.md", "CHANGELOG.md", "CONTRIBUTING.md"]
root_doc = "docs/index"
html_extra_path = ["index.html"]


def add_navigation(app, name, source):
    """Makes the sidebar from the index, with a section for each heading and a page for each row."""
    if name == root_doc:
        for section in source[0].split("\n## ")[1:]:
            rows = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", section, re.M)
            pages = "".join(f"{title} <{path}>\n" for title, path in rows)
            caption = section.partition("\n")[0]
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}```\n"


def setup(app):
    app.connect("source-read", add_navigation)
