from support.map_fixtures import write  # noqa: F401
