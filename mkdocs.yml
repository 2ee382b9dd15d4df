site_name: dicomprep
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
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
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            # The second names methods that serve other layers, and not users.
            filters: ["!^_", "!^(note_.*|check.*|bind|convert|count_planes|drop_steps|drop_zeros|extends|has_row|locate|mark|step_rewards|of_pieces|reopened|limited_to|version_tag|store|release|has_erasures|lineage|is_continued_by|has_pixels|is_absent|flagged_erased|passes|read_before|placings|erased_identities|erasure_tokens|moved_to|classes_in_use|tiled|painted|label_of_code|common_source|withheld|as_trained_on|slot_of|slot_count|samples|scorer|segmenting)$"]
            docstring_section_style: list
            extensions: [griffe_sphinx]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - labels.md
      - audit.md
      - privacy.md
      - pacs.md
      - training.md
      - trainers.md
      - validating.md
      - studies.md
      - volumes.md
      - masks.md
      - segmenting.md
      - replay.md
      - rl-libraries.md
      - gpu.md
      - large-archives.md
      - buckets.md
      - comparison.md
  - Reference:
      - api.md
      - cli.md
      - recipes.md
      - cache-format.md
      - benchmarks.md
      - architecture.md
