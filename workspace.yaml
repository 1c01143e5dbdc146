load_from:
  - python_module: dagster_project.definitions
