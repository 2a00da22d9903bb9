site_name: ray-equal-split
theme:
  name: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
markdown_extensions: [pymdownx.superfences]
nav:
  - Start: index.md
  - Tutorials: [tutorial-fine-tuning.md, tutorial-pretraining.md]
  - Data: [corpus.md, formats.md, text.md, packing.md, cli.md, splitting.md, resume.md]
  - Training: [training.md, phases.md, feeding-a-model.md, preferences-and-rl.md, long-rows.md, stacks.md, monitoring.md, troubleshooting.md]
  - Reference: [api.md, glossary.md, migration.md, guarantees.md, performance.md, design.md]
  - CHANGELOG.md
  - CONTRIBUTING.md
