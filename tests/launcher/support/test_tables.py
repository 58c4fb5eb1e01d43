from isotrain.support.tables import format_table


def test_text_goes_left_and_numbers_right_by_their_width_on_screen():
    rows = [["run", "loss", "note"], ["日本語", "1.5", ""], ["a", "10.25", "best"]]
    assert format_table(rows, left={0, 2}) == [
        "run      loss  note",
        "日本語    1.5",
        "a       10.25  best",
    ]


def test_a_narrow_or_coloured_terminal_changes_nothing(monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    long = "a long cell " * 500 + "ends"
    assert format_table([[long, "1"]], left={0}) == [f"{long}  1"]


def test_brackets_and_colons_are_not_markup():
    assert format_table([["[bold]a[/b]", ":smile:"]], left={0, 1}) == ["[bold]a[/b]  :smile:"]
