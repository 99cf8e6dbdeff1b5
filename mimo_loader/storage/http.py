"""HTTP with nothing but ranged GETs, which is all that a signed URL allows and that every server answers alike."""

from typing import Any

from fsspec.implementations.http import HTTPFileSystem

from ..config.secrets import hide
from ..errors import DataError

_WHOLE_LIMIT = 16 << 20  # bytes of a file that may be fetched whole, from a server that serves no ranges
_VERSION_HEADERS = ("ETag", "Last-Modified")


class RangedHttp(HTTPFileSystem):
    """Only 404 and 410 mean that a file is missing. fsspec's own takes any failure for that."""

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        async with await self._get_range(url, 0, 1) as response:
            if response.status == 416:  # no first byte
                return {"name": url, "size": 0, "type": "file"}
            _check_status(response, url)
            size = _stated_size(response)
            if size is None:
                size = len(await self._whole(url))
            elif response.status == 206:
                await response.read()  # so that the connection can be used again
        return {"name": url, "size": size, "type": "file", **_versions(response)}

    async def read_range(self, url: str, start: int, end: int) -> tuple[bytes, dict[str, Any]]:
        """Also the file's size and version, where the response states them."""
        async with await self._get_range(url, start, end) as response:
            _check_status(response, url)
            size = _stated_size(response)
            if size is not None and (response.status == 206 or (start == 0 and end >= size)):
                return await response.read(), {"size": size, **_versions(response)}
            if response.status == 200:
                return (await _body(response, url))[start:end], {}
        return (await self._whole(url))[start:end], {}

    async def _whole(self, url: str) -> bytes:
        async with await self._get_with(url, {}) as response:
            _check_status(response, url)
            return await _body(response, url)

    async def _get_range(self, url: str, start: int, end: int) -> Any:
        return await self._get_with(url, {"Range": f"bytes={start}-{end - 1}"})

    async def _get_with(self, url: str, headers: dict[str, str]) -> Any:
        # A range of a compressed body would be a range of other bytes.
        headers = {**self.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        return await (await self.set_session()).get(self.encode_url(url), **{**self.kwargs, "headers": headers})


def _check_status(response: Any, url: str) -> None:
    if response.status in (404, 410):
        raise FileNotFoundError(url)
    response.raise_for_status()


def _versions(response: Any) -> dict[str, str | None]:
    return {name: response.headers.get(name) for name in _VERSION_HEADERS}


def _stated_size(response: Any) -> int | None:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    size = response.headers.get("Content-Range" if response.status == 206 else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


async def _body(response: Any, url: str) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _WHOLE_LIMIT:
            raise DataError(
                f"The server of {hide(url)} serves no ranges of uncompressed bytes, which a file of over "
                f"{_WHOLE_LIMIT:,} bytes needs. Copy the file to a disk or an object store."
            )
    return bytes(body)
