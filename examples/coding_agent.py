#!/usr/bin/env python3
"""A small coding agent that runs inside a sandbox, and holds no credential.

    fumehood run --profile coding --secret llm-key --secret git-token --copy examples/coding_agent.py -- \\
        python3 coding_agent.py https://git.corp.example/platform/billing.git fix-rounding "Make the tests pass"

It clones a private repository, installs its requirements, lets a model run commands in it, runs the tests, and pushes a
branch. It does whatever the model asks, and it knows nothing of Fumehood: the gateway adds the logins for git, the
mirror and the model server, and refuses every other destination.

It needs an OpenAI-compatible server at OPENAI_BASE_URL. The project's test of it uses a scripted one, not a model.
"""

import argparse
import json
import os
import subprocess
import sys
import urllib.request
from typing import Any

MOST_TURNS = 20
TESTS = "python3 -m unittest"
SHELL_TOOL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Run a shell command in the repository, and return what it printed.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}


def shell(command: str) -> str:
    print(f"$ {command}", flush=True)
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, flush=True)
    return f"{done.stdout[-8000:]}\nexit code {done.returncode}"


def ask(model: str, messages: list[dict[str, Any]]) -> dict[str, Any]:
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": model, "messages": messages, "tools": [SHELL_TOOL]}).encode(),
        # The variable holds a placeholder, which the gateway replaces.
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]


def work(model: str, goal: str) -> None:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"{goal}\n\n`{TESTS}` prints:\n{shell(TESTS)}"}]
    for _ in range(MOST_TURNS):
        messages.append(answer := ask(model, messages))
        if not answer.get("tool_calls"):
            return
        for call in answer["tool_calls"]:
            result = shell(json.loads(call["function"]["arguments"])["command"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def main() -> None:
    parser = argparse.ArgumentParser(description="Have a model work on a repository, and push the result.")
    for name in ("repository", "branch", "goal"):
        parser.add_argument(name)
    parser.add_argument("--model", default="default")
    options = parser.parse_args()

    subprocess.run(["git", "clone", "--quiet", "--", options.repository, "work"], check=True)
    os.chdir("work")
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if os.path.exists("requirements.txt"):
        subprocess.run(["pip", "install", "--quiet", "-r", "requirements.txt"], check=True)
    work(options.model, options.goal)
    if subprocess.run(TESTS, shell=True).returncode:
        sys.exit("The tests still fail, so nothing is pushed.")

    author = ["-c", "user.name=Coding agent", "-c", "user.email=agent@corp.example"]
    subprocess.run(["git", "add", "--all"], check=True)
    subprocess.run(["git", *author, "commit", "--quiet", "--message", options.goal], check=True)
    subprocess.run(["git", "push", "--quiet", "origin", f"HEAD:refs/heads/{options.branch}"], check=True)


if __name__ == "__main__":
    main()
