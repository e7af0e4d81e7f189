site_name: jplg
site_description: Fast, differentiable filtering in JAX
strict: true
validation:
  anchors: warn
exclude_docs: "*.py\n__pycache__"
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # griffe does not see the constructors that Equinox writes. tests/test_reference.py checks those.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            extensions: [docs/examples.py]
            heading_level: 3
            inherited_members: false
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Start:
      - index.md
      - conventions.md
      - choosing.md
      - migrating.md
  - Filtering:
      - linear.md
      - plg.md
      - nonlinear.md
      - regimes.md
      - counts.md
      - ensembles.md
      - online.md
      - continuous.md
      - rotations.md
      - gaussian-processes.md
  - Learning:
      - forecasting.md
      - structural.md
      - learning.md
      - refinement.md
      - inside-jax.md
      - diagnostics.md
      - tables.md
  - Control:
      - control.md
      - planning.md
      - policy-search.md
      - deployment.md
  - Reference:
      - batches.md
      - kernel.md
      - accelerators.md
      - performance.md
      - validation.md
      - errors.md
      - file-format.md
      - extending.md
      - architecture.md
      - derivatives.md
      - reference.md
