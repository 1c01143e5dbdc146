from dagster_project.cli.commands import Commands


def register(commands: Commands) -> None:
    pass
