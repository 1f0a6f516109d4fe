site_name: toolpost
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Start: [index.md, tutorial.md, frameworks.md, file.md, running.md]
  - Tools: [tools.md, openapi.md, databases.md, integrations.md]
  - Side effects: [approvals.md, actions.md, changes.md, incidents.md, guarantees.md]
  - Many people: [customers.md, notices.md, records.md, conversations.md, chat.md]
  - Production: [service.md, console.md, deployment.md, upgrading.md]
  - Models: [providers.md, gateway.md]
  - Checking a change: [testing.md, replay.md]
  - Look up: [reference.md, api.md, commands.md, troubleshooting.md, performance.md, architecture.md]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            filters: ["!^_"]
            docstring_options: { warn_unknown_params: false }
