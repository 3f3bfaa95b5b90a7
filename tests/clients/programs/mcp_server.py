"""An MCP server on standard input and output, with one tool."""

import json
import sys

TOOL = {
    "name": "high_tide",
    "description": "Gives the time of a port's next high tide.",
    "inputSchema": {"type": "object", "properties": {"port": {"enum": ["Oslo", "Leith"]}}},
    "annotations": {"readOnlyHint": True},
}


def answer(request):
    match request:
        case {"method": "initialize", "params": {"protocolVersion": version}}:
            info = {"name": "tides", "version": "1"}
            return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
        case {"method": "tools/list"}:
            return {"tools": [TOOL]}
        case {"method": "tools/call", "params": {"arguments": {"port": port}}}:
            return {"content": [{"type": "text", "text": f"{port} has high tide at 06:42."}]}
    return {}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": answer(request)}
        print(json.dumps(reply), flush=True)
