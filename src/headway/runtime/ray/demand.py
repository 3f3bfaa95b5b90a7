"""Shows held tasks to Ray's autoscaler."""


def publish_held(holder: str, bundles: list[tuple[dict[str, float], int]]) -> None:
    """Not shown yet."""
