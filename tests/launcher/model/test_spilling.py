import time

import psutil
import torch

from isotrain.model import spilling


def test_weights_past_the_room_keep_their_values_and_leave_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "_SEGMENT_BYTES", 2**25)
    process, first = psutil.Process(), torch.ones(3, 5)
    with spilling.spilling(tmp_path, room=first.nbytes) as place:
        assert place(first) is first
        odd = place(torch.arange(7, dtype=torch.bfloat16))
        placed = [place(torch.full((2**22,), float(number))) for number in range(16)]
        before = process.memory_info().rss
        for weight in placed:
            weight += 1
        deadline = time.monotonic() + 30
        while process.memory_info().rss > before + 2**26:
            assert time.monotonic() < deadline, "the pages were not handed back"
            time.sleep(0.01)
    assert [set(weight[::1000].tolist()) for weight in placed] == [{n + 1} for n in range(16)]
    assert odd.tolist() == list(range(7)) and not list(tmp_path.iterdir())
