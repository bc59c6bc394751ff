site_name: daskslurm
site_description: Turn a Slurm allocation into a Dask cluster with one command
use_directory_urls: false  # so that site/index.html also works without a web server

theme:
  name: material
  font: false  # no request to another host
  features: [content.code.copy, navigation.indexes, navigation.sections]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_", "!^loop$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: [!relative $config_dir]
      check_paths: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

watch: [daskslurm, examples, CHANGELOG.md]

nav:
  - Home: index.md
  - first-job.md
  - Recipes:
      - recipes/index.md
      - recipes/xarray.md
      - recipes/sweep.md
      - recipes/parquet.md
      - recipes/xgboost.md
      - recipes/joblib.md
      - recipes/program.md
  - Guides:
      - guides/batch-jobs.md
      - guides/resume.md
      - guides/reports.md
      - guides/notebooks.md
      - guides/dashboard.md
      - guides/scaling.md
      - guides/gpus.md
      - guides/fabric.md
      - guides/containers.md
      - guides/sites.md
      - guides/migrating.md
      - guides/troubleshooting.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/slurmcluster.md
      - settings.md
      - reference/jobs.md
      - reference/scaling.md
      - reference/resume.md
      - reference/gpus.md
      - reference/networks.md
      - reference/json.md
      - reference/tuning.md
      - security.md
      - performance.md
      - reference/glossary.md
  - Project:
      - changelog.md
      - development.md
