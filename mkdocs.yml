site_name: dcasefast
site_dir: build/site
strict: true
# The built pages open straight from the disk, and fetch nothing.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # it would import every compiled module
            docstring_section_style: list
            extensions: [docs/docstring_examples.py]
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Install: guides/install.md
  - performance.md
  - Tutorials:
      - tutorials/first-detector.md
      - tutorials/reviewed-detector.md
      - tutorials/faster-script.md
      - tutorials/own-model-and-loop.md
  - Guides:
      - guides/features.md
      - guides/drop-ins.md
      - guides/speech.md
      - guides/audio.md
      - guides/labels.md
      - guides/training.md
      - guides/events.md
      - guides/unlabelled.md
      - guides/pretrained.md
      - guides/scale.md
      - guides/predict.md
      - guides/scores.md
      - guides/evaluate.md
      - guides/report.md
      - guides/review.md
      - guides/export.md
      - guides/any-model.md
      - guides/own-loop.md
      - guides/own-model.md
      - guides/dcase2019.md
      - guides/dcase2018.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/models.md
      - reference/metrics.md
      - reference/audio-formats.md
      - reference/label-formats.md
      - reference/files.md
      - reference/glossary.md
  - Python API:
      - reference/api/features.md
      - reference/api/compat.md
      - reference/api/data.md
      - reference/api/training.md
      - reference/api/inference.md
      - reference/api/metrics.md
      - reference/api/models.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/development.md
      - internals/kernels.md
      - internals/batches.md
      - internals/gpu-checks.md
