"""A scripted server for OpenAI's chat completions."""

import json


def scripted(*answers):
    """A handler for an Upstream. An answer is a text, or the name and the arguments of a call of a tool."""
    left = list(answers)

    def handler(call):
        message = {"role": "assistant", "content": (answer := left.pop(0))}
        if not isinstance(answer, str):
            function = {"name": answer[0], "arguments": json.dumps(answer[1])}
            message |= {"content": None, "tool_calls": [{"id": "call-1", "type": "function", "function": function}]}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted"}
        reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
        reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        call.reply(json.dumps(reply), headers={"Content-Type": "application/json"})

    return handler
