site_name: Countermand
site_dir: build/manual
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
hooks: [dev/manual.py]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette: {primary: blue grey}

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            show_attribute_values: false
            show_overloads: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^(model_config|at_least|total|earlier)$"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - Home: index.md
  - tutorial.md
  - Agents:
      - guides/existing-agent.md
      - guides/models.md
      - guides/langgraph.md
      - guides/after-a-stop.md
      - guides/approvals.md
      - guides/conversations.md
      - guides/chat.md
  - Delegations:
      - guides/delegations.md
      - guides/clients.md
      - guides/testing.md
      - guides/fanout.md
  - Connect:
      - guides/a2a.md
      - guides/acp.md
      - guides/mcp.md
      - guides/adapters.md
      - guides/credentials.md
      - guides/gateway.md
      - guides/hosts.md
  - Operate:
      - guides/deploy.md
      - guides/changed-code.md
      - guides/repairs.md
      - guides/store.md
  - Concepts:
      - concepts/runs.md
      - concepts/guarantees.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/outcome.md
      - reference/http.md
      - reference/python.md
      - reference/types.md
      - reference/frameworks.md
      - reference/testing.md
      - changelog.md
  - Evidence and design:
      - reference/compatibility.md
      - stress.md
      - performance.md
      - architecture.md
