"""Serving on the loopback interface, to this machine's own pages alone."""

import socket
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def guard(request: Request, handle: Callable[[Request], Awaitable[Response]]) -> Response:
    """Any web site can send requests to localhost, or point its own name at it."""
    host = request.headers.get("host", "")
    is_foreign = request.headers.get("origin", f"http://{host}") != f"http://{host}"
    # An <img> on another site sends no Origin.
    is_embedded = request.headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.url.path != "/"
    if host.partition(":")[0] not in ("127.0.0.1", "localhost") or is_foreign or is_embedded:
        return JSONResponse({"detail": "Only this server's own page may use it."}, 403)
    response = await handle(request)
    response.headers.update(_HEADERS)
    return response


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise OSError(f"Cannot listen on port {port}; choose another with --port.") from error


def run(app: FastAPI, listening: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening])
