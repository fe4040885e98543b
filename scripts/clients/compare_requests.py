"""The requests that compare_vllm.py sends. They suit SmolLM2-135M-Instruct with a context of 512."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

Fields = dict[str, Any]

MODEL = "smol"
HI = [{"role": "user", "content": "Name a river."}]
PREFILL = [*HI, {"role": "assistant", "content": "The river"}]
LONG = "one two three " * 200
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "visit", "description": "Visits a city.", "parameters": SCHEMA}
NAMED = {"type": "function", "function": {"name": "visit"}}


@dataclass(frozen=True)
class Request:
    """A body of None makes a GET, and a string is sent as it stands."""

    name: str
    path: str
    body: Fields | str | None = None


def posts(
    route: str, path: str, base: Fields, cases: dict[str, Fields]
) -> Iterator[Request]:
    """Yields base with each case's fields. A name that ends in "+" is sent both whole and streamed."""
    for name, fields in cases.items():
        body = {
            key: value
            for key, value in {"model": MODEL, **base, **fields}.items()
            if value is not ...
        }
        request = Request(f"{route} {name.rstrip('+')}", path, body)
        yield request
        if name.endswith("+"):
            yield replace(
                request, name=f"{request.name}, streamed", body={**body, "stream": True}
            )


# A value of ... removes a field.
SHARED: dict[str, Fields] = {
    "plain+": {},
    "n": {"n": 2, "temperature": 1, "seed": 1},
    "usage": {"stream": True, "stream_options": {"include_usage": True}},
    "token ids": {"return_token_ids": True},
    "prompt_logprobs": {"prompt_logprobs": 1},
    "bad_words": {"bad_words": ["The", "Paris", "A river"]},
    "truncate": {"truncate_prompt_tokens": 3},
    "quoted": {"max_tokens": "3", "temperature": "0.0", "ignore_eos": "true"},
    "choice": {"structured_outputs": {"choice": ["Nile"]}},
    "unknown model": {"model": "other"},
    "bad top_p": {"top_p": 2},
    "too many tokens": {"max_tokens": 510},
}

CHAT: dict[str, Fields] = {
    "logprobs+": {"logprobs": True, "top_logprobs": 2},
    "stop+": {"stop": ["e"], "max_tokens": 12},
    "echo+": {
        "messages": PREFILL,
        "echo": True,
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "echo of a user": {"echo": True},
    "custom role": {"messages": [{"role": "critic", "content": "Be brief."}, *HI]},
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, *HI]},
    "parts": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}]
    },
    "no model": {"model": ...},
    "request_id": {"request_id": "job-7"},
    "priority": {"priority": 3},
    "truncate right": {"truncate_prompt_tokens": 5, "truncation_side": "right"},
    "truncate to fit": {
        "messages": [{"role": "user", "content": LONG}],
        "truncate_prompt_tokens": -1,
        "max_tokens": 1,
    },
    "truncate to 0": {"truncate_prompt_tokens": 0},
    "truncate past the context": {"truncate_prompt_tokens": 600},
    "empty bad word": {"bad_words": [""]},
    "schema": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": SCHEMA},
        },
        "max_tokens": 20,
    },
    "regex": {"structured_outputs": {"regex": "[0-9]{2}"}},
    "grammar": {"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}},
    "bad grammar": {"structured_outputs": {"grammar": "root ::= ("}},
    "named tool+": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": NAMED,
        "max_tokens": 40,
    },
    "required tool": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 40,
    },
    "auto tool": {"tools": [{"type": "function", "function": FUNCTION}]},
    "allowed_tools": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [NAMED]},
        },
    },
    "tool_choice without tools": {"tool_choice": "required"},
    "greedy n": {"n": 2},
    "no messages": {"messages": ...},
    "empty messages": {"messages": []},
    "too long": {"messages": [{"role": "user", "content": LONG}]},
    "no tokens": {"max_tokens": 0},
    "wrong type": {"max_tokens": "many"},
    "top_logprobs alone": {"top_logprobs": 2},
    "stream_options alone": {"stream_options": {"include_usage": True}},
    "unknown field": {"keep_alive": 5},
}

TEXT: dict[str, Fields] = {
    "logprobs+": {"logprobs": 1},
    "echo+": {"echo": True, "logprobs": 1},
    "score": {"echo": True, "logprobs": 1, "max_tokens": 0},
    "echo truncated": {"echo": True, "truncate_prompt_tokens": 2},
    "two prompts": {"prompt": ["One", "Two"]},
    "ids": {"prompt": [504, 3575]},
    "stop id": {"stop_token_ids": [7042], "logit_bias": {"7042": 100}},
    "bad id": {"prompt": [99999]},
    "empty": {"prompt": ""},
    "suffix": {"suffix": "x"},
    "streamed prompt_logprobs": {"stream": True, "prompt_logprobs": 1},
}

TOKENIZE: dict[str, Fields] = {
    "text": {"prompt": "A river"},
    "strings": {"prompt": "A river", "return_token_strs": True},
    "chat": {"messages": HI},
    "nothing": {},
}

RESPONSES: dict[str, Fields] = {
    "cut short+": {},
    "whole+": {"input": "Say only yes.", "max_output_tokens": 40},
    "items": {
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
    },
    "schema": {
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
        "max_output_tokens": 20,
    },
    "named tool+": {
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "visit"},
        "max_output_tokens": 40,
    },
    "no input": {"input": ...},
    "unknown model": {"model": "other"},
    "unknown previous": {"previous_response_id": "resp_0"},
    "too long": {"input": LONG},
}

MESSAGES: dict[str, Fields] = {
    "plain+": {},
    "system": {"system": [{"type": "text", "text": "Be brief."}]},
    "stop+": {"stop_sequences": ["e"], "max_tokens": 12},
    "prefill": {"messages": PREFILL},
    "named tool+": {
        "tools": [{"name": "visit", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "visit"},
        "max_tokens": 40,
    },
    "no max_tokens": {"max_tokens": ...},
    "unknown model": {"model": "other"},
    "too long": {"messages": [{"role": "user", "content": LONG}]},
}


def requests() -> Iterator[Request]:
    short = {"max_tokens": 4, "temperature": 0}
    chat, text = (
        {"messages": HI, **short},
        {"prompt": "The capital of France is", **short},
    )
    yield from posts("chat", "/v1/chat/completions", chat, SHARED | CHAT)
    yield from posts("text", "/v1/completions", text, SHARED | TEXT)
    yield from posts(
        "invocations", "/invocations", {}, {"chat+": chat, "text": text, "nothing": {}}
    )
    yield from posts("tokenize", "/tokenize", {}, TOKENIZE)
    yield from posts(
        "detokenize", "/detokenize", {}, {"ids": {"tokens": [504]}, "nothing": {}}
    )
    yield from posts(
        "responses",
        "/v1/responses",
        {"input": "Hi", "max_output_tokens": 4, "temperature": 0},
        RESPONSES,
    )
    yield from posts("messages", "/v1/messages", chat, MESSAGES)
    yield from posts(
        "count_tokens",
        "/v1/messages/count_tokens",
        {},
        {"plain": {"messages": HI}, "nothing": {}},
    )
    yield Request("chat not JSON", "/v1/chat/completions", "{")
    for path in [
        "/v1/models",
        "/version",
        "/health",
        "/ping",
        "/v1/responses/resp_0",
        "/v1/completions",
        "/nowhere",
    ]:
        yield Request(f"GET {path}", path)
