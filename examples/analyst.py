"""An analyst's agent: a model writes code that reads a CSV from an allowed host, and the chart comes back.

    export E2B_API_KEY=$(fumehood token create analyst) E2B_DOMAIN=sandboxes.corp.example
    python analyst.py https://reports.corp.example/sales.csv "Show revenue by region" chart.png

The agent's role needs the image code-interpreter, and a default profile that allows the CSV's host. If that host wants
a login, the gateway adds it. This program needs an OpenAI-compatible server at OPENAI_BASE_URL; the project's test of
it uses a scripted one, not a model.
"""

import base64
import os
import sys
from pathlib import Path

from e2b_code_interpreter import Sandbox
from openai import OpenAI

TRIES = 3


def main(url: str, question: str, target: str) -> None:
    with Sandbox.create() as sandbox:
        loaded = sandbox.run_code(f"import pandas; table = pandas.read_csv({url!r}); table.head().to_csv()")
        if loaded.error:
            sys.exit(f"cannot read {url}: {loaded.error.value}")
        prompt = f"The frame `table` begins:\n{loaded.text}\n{question}. Answer with matplotlib code alone."
        for _ in range(TRIES):
            reply = OpenAI().chat.completions.create(
                model=os.environ.get("MODEL", "default"), messages=[{"role": "user", "content": prompt}]
            )
            code = (reply.choices[0].message.content or "").strip().strip("`").removeprefix("python")
            run = sandbox.run_code(code)
            if chart := next((result.png for result in run.results if result.png), None):
                Path(target).write_bytes(base64.b64decode(chart))
                return
            prompt += f"\n\nThis gave no chart:\n{code}\n{run.error.value if run.error else ''}"
    sys.exit(f"the model made no chart in {TRIES} tries")


if __name__ == "__main__":
    main(*sys.argv[1:])
