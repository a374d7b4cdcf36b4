import pytest

from stoker.catalog.globs import Selection

PATHS = ["a.jpg", "train/a.jpg", "train/cat/b.jpg", "train/cat/b.txt", "train2/a.jpg", "a[1]"]


@pytest.mark.parametrize(
    ("include", "exclude", "chosen"),
    [
        ([], [], PATHS),
        (["train/**"], [], PATHS[1:4]),
        ([" /train/ ", ""], [], PATHS[1:4]),
        (["*.jpg"], [], ["a.jpg"]),
        (["**/*.jpg"], ["train/cat"], ["a.jpg", "train/a.jpg", "train2/a.jpg"]),
        (["train/**/b.???"], ["**/*.txt"], ["train/cat/b.jpg"]),
        (["train[0-9]", "a[[]1]"], [], ["train2/a.jpg", "a[1]"]),
        (["TRAIN"], [], []),
    ],
)
def test_patterns_start_at_the_root_and_take_whole_folders(include, exclude, chosen):
    assert [path for path in PATHS if path in Selection(include, exclude)] == chosen


def test_a_pattern_made_to_backtrack_still_ends():
    assert "a/" * 200 + "a" * 255 not in Selection(["**/a/" * 40 + "*a" * 40 + "b"])
