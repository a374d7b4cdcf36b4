"""The lean client against a server that sends exactly the bytes it is given."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest
from yarl import URL

from stoker.api.errors import AccessDenied, Unavailable
from stoker.sources.block_client import BlockClient
from tests.ports import free_port

HEAD = b"HTTP/1.1 200 OK\r\nETag: a\r\nContent-Length: 5\r\n\r\n"
HANG_UP = None


def client_of(port, new_socket=lambda address: socket.socket(*address[:3]), silence=30):
    return BlockClient(URL(f"http://127.0.0.1:{port}"), None, new_socket, 30, silence)


@asynccontextmanager
async def answering(*answers, **options):
    """Each answer is a list of pieces. Yields a client, and the connection on which each request came."""
    answers, asked, writers = list(answers), [], []

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                asked.append(writers.index(writer))
                for piece in answers.pop(0):
                    writer.close() if piece is HANG_UP else writer.write(piece)
                    await asyncio.sleep(0.002)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        client = client_of(server.sockets[0].getsockname()[1], **options)
        try:
            yield client, asked
        finally:
            client.close()
            for writer in writers:
                writer.close()


async def test_an_answer_is_whole_wherever_it_is_split():
    whole = HEAD + b"hello"
    async with answering(*([whole[:at], whole[at:]] for at in range(len(whole)))) as (client, asked):
        for _ in whole:
            assert await client.get("/a", {}, 5) == (200, {"etag": "a", "content-length": "5"}, b"hello")
    assert set(asked) == {0}


async def test_a_refusal_comes_with_its_document():
    async with answering([b"HTTP/1.1 404 No\r\nContent-Length: 4\r\n\r\n<e/>"]) as (client, _):
        assert (await client.get("/a", {}, 5))[::2] == (404, b"<e/>")


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\nhello",
        b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello!",
        b"HTTP/1.1 500 No\r\nContent-Length: 99999999999\r\n\r\n",
        HEAD + b"hello and more",
        b"x" * 20_000,
    ],
    ids=lambda answer: repr(answer[9:50]),
)
async def test_anything_unusual_is_left_to_the_full_client_for_a_while(answer):
    async with answering([answer]) as (client, asked):
        assert [await client.get("/a", {}, 5) for _ in range(2)] == [None, None]
    assert len(asked) == 1


@pytest.mark.parametrize(("rest", "cause"), [([HANG_UP], "broke"), ([], "stopped answering")])
async def test_half_a_body_is_an_error_and_its_connection_is_not_used_again(rest, cause):
    async with answering([HEAD, b"he", *rest], [HEAD + b"world"], silence=1) as (client, asked):
        with pytest.raises(Unavailable, match=cause):
            await client.get("/a", {}, 5)
        assert (await client.get("/b", {}, 5)).body == b"world"
    assert asked == [0, 1]


async def test_the_answer_to_an_abandoned_request_reaches_no_other():
    async with answering([], [HEAD + b"world"]) as (client, asked):
        abandoned = asyncio.create_task(client.get("/a", {}, 5))
        while not asked:
            await asyncio.sleep(0.001)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        assert (await client.get("/b", {}, 5)).body == b"world"
    assert asked == [0, 1]


async def test_a_header_cannot_carry_another():
    async with answering() as (client, asked):
        assert await client.get("/a", {"if-match": "a\r\nrange: bytes=0-0"}, 5) is None
    assert not asked


async def test_failing_to_connect_is_left_to_the_full_client_but_a_refused_address_is_final():
    def refuse(_):
        raise AccessDenied("reserved")

    assert await client_of(free_port()).get("/a", {}, 5) is None
    with pytest.raises(AccessDenied):
        await client_of(free_port(), refuse).get("/a", {}, 5)
