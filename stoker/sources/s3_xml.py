"""S3's XML answers."""

from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from stoker.api.errors import StokerError
from stoker.api.objects import StoredObject
from stoker.sources.answers import parse_xml
from stoker.sources.base import Page
from stoker.sources.store import SECOND


def parse_listing(body: bytes) -> tuple[Page, str | None]:
    root, ns, decode = _open(body, "ListBucketResult")
    key, size, etag, modified = (ns + tag for tag in ("Key", "Size", "ETag", "LastModified"))
    try:
        objects = [
            StoredObject(
                decode(item.findtext(key, "")),
                int(item.findtext(size, "")),
                item.findtext(etag, "").strip('"'),
                _whole_seconds(item.findtext(modified, "")[:19]),
            )
            for item in root.findall(ns + "Contents")
        ]
        prefixes = [decode(item.findtext(ns + "Prefix", "")) for item in root.findall(ns + "CommonPrefixes")]
    except ValueError as error:
        raise StokerError(f"the store's listing is malformed: {error}") from None
    token = root.findtext(ns + "NextContinuationToken") or None
    truncated = root.findtext(ns + "IsTruncated", "").strip().lower()
    if truncated == "true" and token is None:
        raise StokerError("the store cut a listing short without a continuation token; it must support ListObjectsV2")
    return Page(objects, prefixes), None if truncated == "false" else token


def find_version(body: bytes, stored: StoredObject) -> str | None:
    """The id under which a versioned bucket keeps this content."""
    root, ns, decode = _open(body, "ListVersionsResult")
    for item in root.findall(ns + "Version"):
        key, etag = decode(item.findtext(ns + "Key", "")), item.findtext(ns + "ETag", "").strip('"')
        if (key, etag) == (stored.key, stored.version):
            return item.findtext(ns + "VersionId")
    return None


def parse_error(body: bytes) -> tuple[str, str]:
    """The code and the bucket's region, where given. The rest of the document quotes credentials."""
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        return "", ""
    return root.findtext("{*}Code", ""), root.findtext("{*}Region", "")


def _open(body: bytes, expected: str) -> tuple[ElementTree.Element, str, Callable[[str], str]]:
    root = parse_xml(body, expected)
    ns = root.tag.removesuffix(expected)
    return root, ns, _decode if root.findtext(ns + "EncodingType") == "url" else str


def _decode(text: str) -> str:
    text = text.replace("%2F", "/")  # often the only escape, and unquote is slow
    return unquote_plus(text) if "%" in text or "+" in text else text


@lru_cache(maxsize=1024)
def _whole_seconds(timestamp: str) -> int:
    """HEAD knows no fractions, and must agree with the listing."""
    return int(datetime.fromisoformat(timestamp + "Z").timestamp()) * SECOND
