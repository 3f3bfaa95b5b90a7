"""Many models behind one deployment, each replica holding a few."""

from headway.runtime.routing import current_model_id


def get_multiplexed_model_id() -> str:
    """The model that the current call or batch is for, or "" if its caller named none."""
    return current_model_id.get()
