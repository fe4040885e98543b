"""Sends the same requests to vLLM and to Belay, and prints how the answers differ.

Start both on SmolLM2-135M-Instruct, with these flags:

    --dtype float32 --max-model-len 512 --served-model-name smol --enable-auto-tool-choice --tool-call-parser hermes

It compares the status, the JSON's shape, the sequence of event types, and the values that greedy sampling fixes.
The exit status is 1 if there is a difference. docs/vllm.md explains those that remain.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, TypedDict

from compare_requests import Request, requests

# The values of these keys are compared too, and not only their types.
KINDS = {
    "object",
    "type",
    "role",
    "status",
    "finish_reason",
    "stop_reason",
    "stop_sequence",
    "reason",
}
# The keys of these objects are tokens.
TOKEN_MAPS = (".top_logprobs[]", ".prompt_logprobs[]")
# These paths hold what a greedy request must give on both servers.
RESULTS = {
    ".choices[].text",
    ".choices[].message.content",
    ".usage.prompt_tokens",
    ".usage.input_tokens",
    ".input_tokens",
    ".tokens[]",
    ".token_strs[]",
    ".prompt",
}


class Answer(TypedDict):
    status: int
    body: str


def send(url: str, request: Request) -> Answer:
    text = json.dumps(request.body) if isinstance(request.body, dict) else request.body
    data = None if text is None else text.encode()
    call = urllib.request.Request(
        url.rstrip("/") + request.path, data, {"Content-Type": "application/json"}
    )
    try:
        with urllib.request.urlopen(call, timeout=300) as response:
            return {"status": response.status, "body": response.read().decode()}
    except urllib.error.HTTPError as error:
        return {"status": error.code, "body": error.read().decode()}


def answers(source: str) -> dict[str, Answer]:
    """Asks the server at a URL, or reads a file that --record wrote."""
    if "://" in source:
        return {request.name: send(source, request) for request in requests()}
    recorded: dict[str, Answer] = json.loads(Path(source).read_text())
    return recorded


def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def events(body: str) -> Iterator[tuple[str, Any]]:
    """Yields the type and data of each server-sent event. A body that is no stream is one event without a type."""
    if not body.startswith(("data:", "event:")):
        yield "", parse(body)
        return
    for block in body.strip().split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.splitlines())
        data = parse(fields["data"])
        unnamed = (
            data
            if isinstance(data, str)
            else "chunk"
            if data.get("choices")
            else "chunk without choices"
        )
        yield fields.get("event", unnamed), data


def walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, dict):
        for key, member in value.items():
            yield from walk(
                member, f"{path}.{'*' if path.endswith(TOKEN_MAPS) else key}"
            )
    elif isinstance(value, list):
        for item in value:
            yield from walk(item, f"{path}[]")


def shape(request: Request, body: str) -> dict[str, set[str]]:
    """Maps each path in a body to the types, or the values, that it has."""
    greedy = (
        not isinstance(request.body, dict)
        or float(request.body.get("temperature", 0)) == 0
    )
    names = {
        dict: "object",
        list: "array",
        str: "string",
        bool: "boolean",
        int: "number",
        float: "number",
    }
    found = defaultdict(set)
    for event, data in events(body):
        for path, value in walk(data, event):
            exact = path.rpartition(".")[2] in KINDS or (greedy and path in RESULTS)
            found[path].add(
                json.dumps(value) if exact or value is None else names[type(value)]
            )
    return found


def differences(request: Request, vllm: Answer, belay: Answer) -> Iterator[str]:
    if vllm["status"] != belay["status"]:
        yield f"status: vLLM {vllm['status']}, Belay {belay['status']}"
        return
    orders = [
        [kind for kind, _ in groupby(kind for kind, _ in events(a["body"]))]
        for a in (vllm, belay)
    ]
    if orders[0] != orders[1]:
        yield f"events: vLLM {orders[0]}, Belay {orders[1]}"
    theirs, ours = shape(request, vllm["body"]), shape(request, belay["body"])
    for path in sorted(theirs.keys() | ours.keys()):
        # What one side lacks is reported once, and not again for each of its parts.
        parent = (
            path.removesuffix("[]") if path.endswith("[]") else path.rpartition(".")[0]
        )
        if theirs.get(path) != ours.get(path) and theirs.get(parent, set()) & ours.get(
            parent, set()
        ):
            left, right = (
                " or ".join(sorted(side.get(path, {"absent"})))
                for side in (theirs, ours)
            )
            # A field is named by its last two keys, so that it counts once however many events repeat it.
            field = ".".join(path.split(".")[1:][-2:]).removeprefix("response.")
            yield f"{field}: vLLM {left}, Belay {right}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "vllm",
        help="vLLM's base URL, such as http://127.0.0.1:8001, or a file from --record",
    )
    parser.add_argument("belay", help="Belay's base URL")
    parser.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="keep vLLM's answers, to compare again without it",
    )
    args = parser.parse_args()

    vllm = answers(args.vllm)
    if args.record:
        args.record.write_text(json.dumps(vllm, indent=1))
    belay = answers(args.belay)

    found: dict[str, list[str]] = defaultdict(list)
    for request in requests():
        for difference in set(
            differences(request, vllm[request.name], belay[request.name])
        ):
            found[difference].append(request.name)
    for difference, names in sorted(found.items()):
        more = f", and {len(names) - 3} more" if len(names) > 3 else ""
        print(f"{difference}\n    {'; '.join(names[:3])}{more}")
    print(f"{len(belay)} requests, {len(found)} differences")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
