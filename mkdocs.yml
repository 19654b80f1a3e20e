site_name: keras-pooling
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/notebooks.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Which pooling for which task: index.md
  - Manual:
      - Semantics: semantics.md
      - Seeds: seeds.md
      - Engines and GPU: engines.md
      - Saving, export and distribution: export.md
      - Moving from other libraries: migration.md
  - API reference:
      - Layers: layers.md
      - Ops: ops.md
      - tf.nn and torch functions: compat.md
      - Other functions: functions.md
  - Background:
      - Performance: performance.md
      - The paper's experiment: experiment.md
      - Architecture: architecture.md
      - Contributing: contributing.md
