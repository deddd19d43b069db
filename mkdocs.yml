site_name: replaybench
site_description: Replay for continual learning in PyTorch, as a library and a benchmark.
site_dir: build/site
use_directory_urls: false  # So that the built site also opens from the disk.
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
extra_css: [site.css]

theme:
  name: material
  font: false  # The site asks no other host for anything.
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

# index.md, changelog.md, contributing.md and reference/ come from docs/site_hooks.py.
nav:
  - Home: index.md
  - Other tools: other-tools.md
  - Tutorials:
      - Test a replay idea: tutorials/replay-idea.md
      - Fine-tune without forgetting: tutorials/fine-tuning.md
      - Add classes to a classifier: tutorials/classifier.md
  - Test a replay idea:
      - Your own parts: own-parts.md
      - studies.md
      - statistics.md
      - protocols.md
  - Stop a model forgetting:
      - fine-tuning.md
      - own-loop.md
      - drift.md
      - classifier.md
      - recommend.md
      - saved-models.md
  - What we found:
      - results.md
      - RAVEN: raven.md
      - performance.md
  - Look something up:
      - data.md
      - strategies.md
      - settings.md
      - reference/settings.md
      - reference/names.md
      - api.md
  - Python reference:
      - reference/experiments.md
      - reference/buffer.md
      - reference/trainers.md
      - reference/models.md
      - reference/parts.md
      - reference/metrics.md
  - The project:
      - changelog.md
      - contributing.md
      - architecture.md
