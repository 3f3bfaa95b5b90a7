from pathlib import Path

from tests.surface import listing

ADVICE = "if the change is meant, run: python -m tests.surface > tests/surface.txt"


def test_the_public_surface_is_as_listed():
    listed = Path(__file__).with_name("surface.txt").read_text()
    assert listing().splitlines() == listed.splitlines(), ADVICE
