import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.api.annotation import MAX_MOUNTS, parse_mounts
from stoker.api.errors import BadInput


def parsed(text):
    return [(mount.dataset, str(mount.path)) for mount in parse_mounts(text)]


@pytest.mark.parametrize(
    "text",
    [
        "imagenet:/data,ckpt:/mnt/ckpt",
        " imagenet : /data/ , ckpt:/mnt/ckpt, ",
        "imagenet:/data\r\n\r\nckpt:/mnt/ckpt\r\n",
        "imagenet://data,ckpt:/mnt/./ckpt,imagenet:/data",
    ],
)
def test_text_as_people_type_it_reads_like_clean_text(text):
    assert parsed(text) == [("imagenet", "/data"), ("ckpt", "/mnt/ckpt")]


def test_a_name_may_carry_a_snapshot():
    mounts = parse_mounts("a @ 20260101-120000-abc123 :/old, a:/new")
    assert [(mount.dataset, mount.snapshot) for mount in mounts] == [("a", "20260101-120000-abc123"), ("a", "")]


def test_paths_that_only_start_alike_do_not_overlap():
    assert parsed("a:/data,a:/data 2") == [("a", "/data"), ("a", "/data 2")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ,\n", "no Dataset is named"),
        ("imagenet", "is not NAME:/PATH"),
        ("imagenet:/data:rx", "is not NAME:/PATH"),
        ("a:/a b:/b", "with commas between"),
        ("ImageNet:/data", "not a Dataset name"),
        ("imagenet@:/data", "not a snapshot's id"),
        ("imagenet@a@b:/data", "not a snapshot's id"),
        (":/data", "not a Dataset name"),
        ("a" * 64 + ":/data", "not a Dataset name"),
        ("team/imagenet:/data", "in the pod's namespace"),
        ("imagenet:data", "absolute path"),
        ("imagenet:/", "absolute path"),
        ("imagenet:/data/..", "absolute path"),
        ("imagenet:/da\0ta", "absolute path"),
        ("imagenet:/" + "x" * 1024, "longer than 1024"),
        ("a:/data,b:/data/", "overlap"),
        ("a:/data/labels,b:/data", "overlap"),
        (",".join(f"a:/{number}" for number in range(MAX_MOUNTS + 1)), "a pod can have 16"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_mounts(text)


@given(st.lists(st.sampled_from(["a", "b:", "a:/", ":", "/", ".", ",", " ", "\n"]) | st.text(max_size=2)).map("".join))
def test_any_text_is_refused_in_one_line_or_reads_back_the_same(text):
    try:
        mounts = parse_mounts(text)
    except BadInput as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert parse_mounts(",".join(f"{mount.view}:{mount.path}" for mount in mounts)) == mounts
