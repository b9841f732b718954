site_name: schurx
site_description: Gaussian conditioning on structured lineax operators, in JAX.
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start here: index.md
  - A Gaussian process: gaussian-process.md
  - A time series: time-series.md
  - A field on a graph: graphs.md
  - A step inside a model: in-a-model.md
  - Flat priors and REML: flat-priors.md
  - Counts and outliers: counts.md
  - Choosing a structure: structures.md
  - jit, vmap, grad and scan: transformations.md
  - Errors and numerics: numerics.md
  - Matrix-free: matrix-free.md
  - Several devices: devices.md
  - Notebooks: notebooks.md
  - Adding your own operator: extending.md
  - Coming from gaussx: gaussx.md
  - Architecture: architecture.md
  - Reference: reference.md
  - Benchmarks: benchmarks.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false}
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
