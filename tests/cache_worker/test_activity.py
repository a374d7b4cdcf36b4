from types import SimpleNamespace

from stoker.cache_worker import activity
from stoker.cache_worker.activity import MAX_READERS, Books
from stoker.protocol.worker_messages import Tally


def waited(*readers):
    return Tally(0, 0, 0, 0, 0, [], [(reader, "data", 1.0) for reader in readers], None)


def new_books():
    return Books(SimpleNamespace(cache=SimpleNamespace(tiers=[])))


def test_a_server_cannot_make_up_labels():
    books = new_books()
    books.tidy({"team/claimer"})
    books.enter(waited("team/claimer", "other/made-up"), reader="team/sidecar")
    books.enter(waited("team/claimer", "other/made-up"), reader="")
    assert books.activity.waits == {"team/sidecar": {"data": 2}, "team/claimer": {"data": 1}, "": {"data": 1}}


def test_readers_are_bounded_and_leave_with_their_pods(monkeypatch):
    books = new_books()
    books.tidy({f"team/{number}" for number in range(3 * MAX_READERS)})
    assert len(books.activity.waits) == MAX_READERS + 1
    monkeypatch.setattr(activity, "_KEPT_SECONDS", 0)
    books.tidy({"team/last"})
    assert books.activity.waits.keys() == {"", "team/last"}
