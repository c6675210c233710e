site_name: interp
# Plain .html links let the built site open from disk, without a server.
use_directory_urls: false
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
  navigation_depth: 3
extra_css: [site.css]

nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - Overview: how-to/README.md
      - how-to/probes.md
      - how-to/geometry.md
      - how-to/edits.md
      - how-to/swaps.md
      - how-to/hypotheses-and-errors.md
      - how-to/one-token-answers.md
      - how-to/circuits.md
      - how-to/neurons.md
      - how-to/dictionaries.md
      - how-to/erasure.md
      - how-to/explain.md
      - how-to/your-task.md
      - how-to/your-files.md
      - how-to/write-a-study.md
      - how-to/checkpoints.md
      - how-to/two-models.md
      - how-to/command-line.md
      - how-to/notebooks.md
      - how-to/paper.md
  - Results:
      - findings.md
      - studies.md
  - Reference:
      - terms.md
      - models.md
      - intervals.md
      - formats.md
      - performance.md
      - api.md
      - architecture.md
      - changelog.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # Griffe sees no arguments in a TypedDict. The tests check that every `Args:` matches its signature.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
