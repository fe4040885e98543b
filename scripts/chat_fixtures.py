"""Writes what transformers renders for the chat template tests.

Every template in a folder meets every conversation below. Each line of
snippets.txt is a template too, with ↵ for a newline and ␍ for a carriage return.
--templates and --output write the same for other templates.
"""

import argparse
import json
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from tokenizers import Tokenizer, models

TESTDATA = Path(__file__).resolve().parents[1] / "host/internal/chat/testdata"
NOW = datetime(2031, 3, 4, 17, 5, 9)

Json = dict[str, Any]


def say(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def call(call_id: str, arguments: Any) -> Json:
    function = {"name": "cut", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def tool(name: str, description: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "cut",
        "w < 9 & é",
        {
            "width": {"type": "number", "minimum": 0.0, "maximum": 1e21},
            "depth": {"type": "integer", "maximum": 2**64 - 1},
            "angle": {"type": "array", "items": {"type": "string"}, "default": None},
        },
    ),
    tool("rest", 'Say "no"\u2028\\ \U0001f9d7', {}),
]
ASK = say("user", " Cut it.\n")
RULES = say("system", "Mind the edge. ")
FIRST_CALL = call("call00001", {"width": 2.0, "angle": ["<a>", "é"], "depth": 3})
SECOND_CALL = call("call00002", {})
RESULT = say("tool", '{"ok": true}', tool_call_id="call00001")
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}

CONVERSATIONS: dict[str, Json] = {
    "question": {"messages": [ASK]},
    "system": {"messages": [RULES, ASK], "kwargs": {"extras": ["saw", "shell", "awl"]}},
    "turns": {
        "messages": [ASK, say("assistant", "{{ 好 }}\r\n"), say("user", "\x1c\u00a0")],
        "add_generation_prompt": False,
    },
    "out of order": {"messages": [ASK, ASK]},
    "no thinking": {"messages": [ASK], "kwargs": {"enable_thinking": False}},
    "reasoning": {
        "messages": [
            ASK,
            say("assistant", "<think>\nold\n</think>\n\nDone."),
            say("user", "Again."),
            say("assistant", "Yes.", reasoning="\nnew\n"),
            say("assistant", "No."),
        ]
    },
    "parts": {"messages": [say("user", [{"type": "text", "text": "It's"}])]},
    "tools": {"messages": [RULES, ASK], "tools": TOOLS},
    "call": {
        "messages": [ASK, say("assistant", None, tool_calls=[FIRST_CALL]), RESULT],
        "tools": TOOLS[1:],
    },
    "two calls": {
        "messages": [
            ASK,
            say("assistant", "On it.", tool_calls=[FIRST_CALL, SECOND_CALL]),
            RESULT,
            say("tool", "late", tool_call_id="call00002"),
            say("assistant", "Done.", tool_calls=None),
            say("user", "Thanks."),
        ]
    },
    "string arguments": {
        "messages": [ASK, say("assistant", "", tool_calls=[call("call00001", "{}")])]
    },
    "continue": {"messages": [ASK, say("assistant", "First, ")], **CONTINUE},
    "continue parts": {
        "messages": [ASK, say("assistant", [{"type": "text", "text": "So"}])],
        **CONTINUE,
    },
}

SNIPPET_INPUT: Json = {
    "messages": [say("user", "a| oak "), say("assistant", "b| elm")],
    "kwargs": {
        "data": {"z": [1, 2.0, None, True], "a": {}, "items": "é\U0001f9d7\x7f\b'"},
        "rows": [{"n": "b", "v": 2}, {"n": "C", "v": 0}, {"n": "a", "v": 2}],
    },
}


def render(template: str, conversation: Json) -> str | None:
    """Returns the prompt, or None if transformers raises."""
    untyped_class: Any = transformers.PreTrainedTokenizerFast
    tokenizer = untyped_class(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    try:
        prompt = tokenizer.apply_chat_template(
            conversation["messages"],
            tools=conversation.get("tools"),
            chat_template=template,
            add_generation_prompt=conversation["add_generation_prompt"],
            continue_final_message=conversation.get("continue_final_message", False),
            tokenize=False,
            **conversation.get("kwargs", {}),
        )
    except Exception:  # noqa: BLE001 (a template can raise anything)
        return None
    return str(prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", type=Path, default=TESTDATA / "templates")
    parser.add_argument("--output", type=Path, default=TESTDATA / "expected.json")
    args = parser.parse_args()

    inputs = {
        name: {"add_generation_prompt": True, **conversation}
        for name, conversation in {**CONVERSATIONS, "snippet": SNIPPET_INPUT}.items()
    }
    snippets = (TESTDATA / "snippets.txt").read_text(encoding="utf-8").splitlines()
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = NOW
        templates = {
            path.name: {
                name: render(path.read_text(encoding="utf-8"), inputs[name])
                for name in CONVERSATIONS
            }
            for path in sorted(args.templates.glob("*.jinja"))
        }
        sources = [line.replace("↵", "\n").replace("␍", "\r") for line in snippets]
        rendered = {s: render(s, inputs["snippet"]) for s in sources if s}

    fixture = {"inputs": inputs, "templates": templates, "snippets": rendered}
    text = json.dumps(fixture, ensure_ascii=False, indent=1)
    args.output.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
