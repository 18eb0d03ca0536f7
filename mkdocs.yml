site_name: evidence-transport
site_dir: build/site
use_directory_urls: false # so that the built site also works without a server
theme:
  name: readthedocs
  highlightjs: false # it loads from a CDN; Pygments highlights at build time
extra_css: [style.css]

nav:
  - Overview: index.md
  - Tutorials: [tutorials/porting.md, tutorials/triton-kernel.md, tutorials/photos.md]
  - Operators: [conventions.md, operators.md, fields.md, neural.md, color.md, backends.md]
  - Replacing a library: [nerfacc.md, tinycudann.md]
  - Testing and timing: [testing.md, adding-an-operator.md, benchmarks.md]
  - Reconstruction: [captures.md, camera-checks.md, results.md, sweep.md, refine.md, training.md, measurements.md]
  - API reference:
      - Index: api.md
      - api/geometry.md
      - api/operators.md
      - api/scene.md
      - api/neural.md
      - api/color.md
      - api/compat.md
      - api/testing.md
      - api/data.md
      - api/export.md
      - api/training.md
      - api/workflows.md
  - About: [credits.md]

strict: true # a warning fails the build
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/.mkdocs/source_links.py]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: { permalink: true }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/.mkdocs/docstrings.py]
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            merge_init_into_class: true
            line_length: 110
            docstring_options: { warnings: false } # a `Returns` section describes shapes, not one type for each line
