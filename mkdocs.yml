site_name: popxl
site_dir: build/site
use_directory_urls: false  # So that the site can be read from files, with no server.
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/site_hooks.py
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
validation:
  anchors: warn
