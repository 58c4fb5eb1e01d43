from isotrain import Traffic
from isotrain.preflight.plan.traffic import Wire, wire
from isotrain.runtime.grid import Grid

TWO_HOSTS_OF_FOUR = Grid(data_ranks=8, devices=4)


def test_a_ring_crosses_once_from_each_host():
    assert wire(TWO_HOSTS_OF_FOUR, [[Traffic("data", 70)]]) == Wire(420, 140, 70, 70)


def test_direct_traffic_crosses_for_every_distant_peer():
    assert wire(TWO_HOSTS_OF_FOUR, [[Traffic("data", 70, ring=False)]]) == Wire(240, 320, 30, 160)


def test_tensor_groups_stay_within_hosts_and_stages_cross():
    grid = Grid(stages=2, data_ranks=2, tensor_ranks=2, devices=4)
    both = [Traffic("tensor", 1), Traffic("data", 10), Traffic("end_stages", 1000)]
    stages = [[*both, Traffic("next_stage", 100)], [*both, Traffic("previous_stage", 100)]]
    found = wire(grid, stages)
    assert (found.within_hosts, found.between_hosts) == (8 * 11, 8 * 1100)


def test_nothing_is_sent_to_a_group_of_one():
    alone = [Traffic(along, 5) for along in ("data", "tensor", "next_stage", "end_stages")]
    assert wire(Grid(), [alone]).total == 0
