site_name: ray-equal-split
theme:
  name: material
  font: false # The site asks no other server for anything.
  features: [navigation.sections, navigation.footer, navigation.top, search.highlight, content.code.copy]
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: |
  /*.py
  __pycache__
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins: [search]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - Start: index.md
  - Tutorials:
      - Fine-tuning on chats: tutorial-fine-tuning.md
      - Pretraining on a mixture: tutorial-pretraining.md
  - How-to guides:
      - Overview: how-to/index.md
      - how-to/replace-streaming-split.md
      - how-to/save-and-resume.md
      - how-to/exact-steps.md
      - how-to/ramp-up-the-batch.md
      - how-to/extend-the-context.md
      - how-to/change-the-mixture.md
      - how-to/loss-by-source.md
      - how-to/loss-spike.md
      - how-to/validate.md
      - how-to/tables-and-images.md
      - how-to/large-models.md
      - how-to/several-nodes.md
      - how-to/hangs.md
  - Concepts:
      - How it works: concepts.md
      - glossary.md
  - Reference for data: [corpus.md, formats.md, text.md, packing.md, preferences-and-rl.md, splitting.md, cli.md]
  - Reference for training: [training.md, phases.md, resume.md, feeding-a-model.md, stacks.md, long-rows.md, without-steps.md, monitoring.md]
  - Look-up: [troubleshooting.md, api.md, migration.md, guarantees.md, performance.md]
  - The project: [CHANGELOG.md, design.md, CONTRIBUTING.md]
