"""Sphinx's settings for `make docs`. The pages are plain Markdown, and index.md has the navigation."""

project = "hvdcpp"

extensions = ["myst_parser", "sphinx_copybutton"]
# Links to headings then work as they do in a repository's own view of the pages.
myst_heading_anchors = 4
# They would turn the `--` of a flag into a dash.
smartquotes = False

html_theme = "furo"
html_title = "hvdcpp"
html_show_copyright = False
html_copy_source = False
html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
