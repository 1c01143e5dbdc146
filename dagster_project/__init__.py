"""The Dagster project and the command line over `data_assets.builders`."""
