site_name: keras-pooling
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guide:
      - Semantics: semantics.md
      - Seeds: seeds.md
      - Engines and GPU: engines.md
      - Saving, export and distribution: export.md
      - Moving from other libraries: migration.md
  - API reference:
      - Layers: layers.md
      - Ops: ops.md
      - tf.nn and torch functions: compat.md
      - Engines, conversion, averaging and plotting: functions.md
  - Background:
      - Performance: performance.md
      - The paper's experiment: experiment.md
      - Architecture: architecture.md
      - Contributing: contributing.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/layer_reference.py]
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3
