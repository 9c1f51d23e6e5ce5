# The hooks use the tools in .venv, which any of `make lint`, `make test` or `make docs` creates.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, markdown]
      - id: basedpyright
        name: basedpyright
        entry: .venv/bin/basedpyright
        language: unsupported
        files: ^(xdsl_shard/|pyproject\.toml$)
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: unsupported
        files: ^(xdsl_shard/|pyproject\.toml$)
        pass_filenames: false
      - id: generated-pages
        name: generated reference pages
        entry: .venv/bin/python docs/generate_reference.py
        language: unsupported
        files: ^(xdsl_shard/|docs/)
        pass_filenames: false
minimum_pre_commit_version: "4.4.0"
