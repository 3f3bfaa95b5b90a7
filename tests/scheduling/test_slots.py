"""A replica's slots."""

from headway.scheduling.slots import Slots, class_index


def test_a_slot_that_is_kept_for_a_class_is_closed_to_worse_work_unless_that_starves():
    slots = Slots(1, reserved_for=class_index(0))
    assert [slots.has_room(priority) for priority in (-1, 0, 1)] == [True, True, False]
    assert slots.has_room(1, starved=True)
