"""Tool definitions, calls and results, as chat templates take them."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import malformed
from ..storage.limits import parse_json
from .conversation import check_text
from .row import TOOL_CALL, Fields, Ledger, is_blank

_ARGUMENTS = ("arguments", "args", "input", "parameters")  # of OpenAI, LangChain, Anthropic and Llama


def definitions(tools: Any) -> list[Any] | None:
    tools = parse_json(tools, "the tools") if isinstance(tools, str) else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise malformed(f"the tools are {str(tools)[:60]!r}; they must be a list of objects")
    return tools or None


def calls_in(value: Any, ledger: Ledger) -> list[dict[str, Any]]:
    """From one call or a list of them, perhaps as JSON text."""
    value = parse_json(value, "a tool call") if isinstance(value, str) else value
    return [call_in(_opened(call, ledger)) for call in (value if isinstance(value, list) else [value])]


def call_in(call: Fields) -> dict[str, Any]:
    call.used.update(("type", "index"))
    function = _opened(inner, call.ledger) if (inner := call.take("function")) else call
    if not isinstance(name := function.take("name"), str):
        raise _no_call(call.values)
    arguments: Any = next((function.take(key) for key in _ARGUMENTS if not is_blank(function.peek(key))), {})
    if isinstance(arguments, str):  # OpenAI stores text, and templates expect an object
        arguments = parse_json(arguments, "a tool call's arguments")
    identity = {"id": given} if (given := call.take("id")) else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result_text(result: Any) -> str:
    """A result that is data, as the JSON that the tool would send."""
    check_text(result)
    try:
        return json.dumps(result, ensure_ascii=False)
    except TypeError as error:
        raise malformed(f"a tool's result cannot be written as JSON ({error}); give it as text") from None


def _opened(call: Any, ledger: Ledger) -> Fields:
    if not isinstance(call, Mapping):
        raise _no_call(call)
    return Fields(call, ledger, TOOL_CALL)


def _no_call(value: Any) -> Exception:
    return malformed(f"a tool call is {str(value)[:60]!r}; it must be an object with a name and arguments")
