"""Sphinx's settings. The site must load nothing from the internet."""

import holdoff

project = "holdoff"
release = holdoff.__version__

extensions = ["myst_parser"]
myst_heading_anchors = 4  # named as on GitHub, so that one link works in both
highlight_language = "text"
smartquotes = False  # or `--flag` in a heading would lose a dash

add_module_names = False
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"holdoff {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
