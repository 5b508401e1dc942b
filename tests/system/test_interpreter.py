"""The code interpreter, by E2B's two SDKs, the REST API and two agent frameworks."""

import asyncio
import base64
import os
import subprocess
import sys
from pathlib import Path

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox

from tests import javascript
from tests.system import sdk
from tests.upstreams import Upstream
from tests.upstreams.models import scripted

pytestmark = pytest.mark.slow

PNG = b"\x89PNG"
EXAMPLE = Path(__file__).parents[2] / "examples" / "analyst.py"


@pytest.fixture(scope="module")
def agent(appliance):
    with sdk.as_agent(appliance.agent("interpreting", images=["base", "code-interpreter"])) as agent:
        yield agent


@pytest.fixture(scope="module")
def box(agent):
    with Sandbox.create(timeout=1800, envs={"GLOBAL": "g"}) as sandbox:
        yield sandbox


def test_state_streamed_output_and_errors(box):
    seen = []
    run = box.run_code(
        "import os, sys\nx = 41\nprint('é')\nos.system('echo child >&2')\n'a' * 2", on_stdout=seen.append
    )
    assert (run.text, "".join(one.line for one in seen), "".join(run.logs.stderr)) == ("aa", "é\n", "child\n")
    assert box.run_code("x + 1").text == "42"
    assert box.run_code("os.environ['GLOBAL'] + os.environ['OWN']", envs={"OWN": "o"}).text == "go"
    assert box.run_code("'OWN' in os.environ").text == "False"
    error = box.run_code("def f(): 1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero") and "def f()" in error.traceback


def test_charts_and_tables(box):
    [chart] = box.run_code("import matplotlib.pyplot as plt; plt.bar('ab', [1, 2]); plt.show()").results
    assert base64.b64decode(chart.png).startswith(PNG)
    [table] = box.run_code("import pandas, openpyxl, scipy, sklearn; pandas.DataFrame({'a': [1, None]})").results
    assert table.data == {"a": [1.0, None]} and "<table" in table.html


def test_contexts_and_languages(box):
    context = box.create_code_context(cwd="/tmp/work")
    box.run_code("own = 1", context=context)
    assert box.run_code("own").error.name == "NameError"
    assert box.run_code("import os; os.getcwd()", context=context).text == "/tmp/work"
    assert context.id in [one.id for one in box.list_code_contexts()]
    box.restart_code_context(context)
    assert box.run_code("own", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)

    box.run_code("const n = 6", language="js")
    assert box.run_code("await Promise.resolve(n * 7)", language="js").text == "42"
    box.run_code("N=6", language="bash")
    run = box.run_code("echo $((N * 7)); false", language="bash")
    assert ("".join(run.logs.stdout), run.error.name) == ("42\n", "ExitCode")
    with pytest.raises(e2b.SandboxException, match="no kernel for"):
        box.run_code("1", language="r")


@pytest.mark.parametrize(
    ("language", "keep", "forever", "read"),
    [
        ("python", "kept = 7", "while True: pass", "print(kept)"),
        ("js", "var kept = 7", "for (;;) {}", "console.log(kept)"),
        ("bash", "kept=7", "sleep 1000", "echo $kept"),
    ],
)
def test_the_clients_timeout_interrupts_the_code_and_keeps_the_context(box, language, keep, forever, read):
    box.run_code(keep, language=language)
    with pytest.raises(e2b.TimeoutException):
        box.run_code(forever, language=language, timeout=0.5)
    assert "".join(box.run_code(read, language=language).logs.stdout) == "7\n"


@pytest.mark.parametrize(
    ("code", "error", "keeps"),
    [
        ("while True: print('x' * 100_000)", "OutputTooLarge", True),
        ("import IPython.display as d; d.Image(b'\\x89PNG' * 3_000_000, format='png')", "ResultTooLarge", True),
        ("display({'application/json': {'a': [[]] * 600_000}}, raw=True)", "ResultTooLarge", True),
        ("for n in range(2000): display(n)", "TooManyResults", True),
        ("import os; os.kill(os.getpid(), 9)", "KernelDied", False),
    ],
)
def test_bad_code_gets_a_clear_result_and_the_next_run_works(box, code, error, keeps):
    box.run_code("before = 1")
    assert box.run_code(code).error.name == error
    assert box.run_code("'before' in globals()").text == str(keeps)


def test_a_table_of_100_000_cells_is_a_result_whatever_its_text_holds(box):
    run = box.run_code("import pandas; pandas.DataFrame({str(n): ['\",[{,[{'] * 10_000 for n in range(10)})")
    assert (run.error, len(run.results[0].data["9"])) == (None, 10_000)


def test_the_api_runs_code_within_a_timeout_and_each_run_is_an_event(agent, box):
    route = f"sandboxes/{box.sandbox_id}/code/"
    run = agent.post(route, {"code": "print('out'); 6 * 7"})
    assert (run["stdout"], run["results"][0]["text"], run["error"]) == ("out\n", "42", None)
    assert agent.post(route, {"code": "while True: pass", "timeout": 1})["error"]["name"] == "TimeoutError"
    streamed = agent.request("POST", f"{route}stream/", json={"code": "print(1); 1 / 0"}).text
    assert [line[7:] for line in streamed.splitlines() if line.startswith("event: ")] == [
        "started",
        "stdout",
        "exception",
        "end",
    ]

    events = [one for one in agent.events(sandbox=box.sandbox_id) if one["detail"].get("run") == run["id"]]
    assert [one["kind"] for one in events] == ["code.started", "code.ended"]
    assert events[0]["detail"]["code"] == "print('out'); 6 * 7"


def test_the_traffic_token_cannot_run_code(appliance, box):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2B-Traffic-Access-Token": box.traffic_access_token}
    assert httpx.get(f"{appliance.url}/contexts", headers=headers).status_code == 200
    assert httpx.post(f"{appliance.url}/execute", json={"code": "1"}, headers=headers).status_code == 401


def test_an_image_without_a_kernel_says_which_has_one(agent):
    with Sandbox.create("base") as sandbox:
        assert '"code-interpreter" has it' in sandbox.run_code("1").error.value


def test_the_javascript_sdk(agent):
    assert javascript.run("interpreter.js", sdk.variables(agent)) == {
        "streamed": "é☃\n",
        "value": "42",
        "error": "ZeroDivisionError",
        "png": "iVBORw",
        "javascript": "42",
        "timeout": "TimeoutError",
        "kept": "41",
        "command": "from node",
        "signed": "from node",
    }


def test_smolagents(agent):
    from smolagents import CodeAgent, OpenAIModel

    steps = (
        "<code>\nimport socket\nn = 6\n</code>",
        "<code>\nfinal_answer(f'{n * 7} on {socket.gethostname()}')\n</code>",
    )
    with Upstream(None, scripted(*steps)) as server:
        model = OpenAIModel("scripted", api_base=f"http://127.0.0.1:{server.port}/v1", api_key="none")
        with CodeAgent([], model, executor_type="e2b", verbosity_level=-1) as smol:
            assert smol.run("Multiply") == f"42 on fh-{smol.python_executor.sandbox.sandbox_id}"


def test_the_openai_agents_sdk(agent):
    import agents
    from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
    from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
    from agents.sandbox.capabilities import Shell
    from openai import AsyncOpenAI

    def run(**options):
        sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions("e2b", **options))
        return asyncio.run(
            agents.Runner.run(worker, "Multiply", run_config=agents.RunConfig(sandbox=sandbox, tracing_disabled=True))
        )

    with Upstream(None, scripted(("exec_command", {"cmd": "echo $((6 * 7)) on $(uname -n)"}), "done")) as server:
        model = agents.OpenAIChatCompletionsModel(
            "scripted", AsyncOpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none")
        )
        worker = SandboxAgent(name="worker", model=model, capabilities=[Shell()], default_manifest=Manifest())
        assert run().final_output == "done"
        assert b"42 on fh-" in server.requests[1].body
        with pytest.raises(Exception, match=r"does not support network\.allow_public_traffic"):
            run(exposed_ports=(8000,))


def test_the_analysts_example_returns_a_chart(appliance, tmp_path):
    script = scripted("table.plot.bar('nothing')", "```python\ntable.plot.bar('region', 'revenue')\n```")
    with (
        Upstream(None, lambda call: call.reply("region,revenue\nnorth,3\nsouth,5\n")) as reports,
        Upstream(None, script) as model,
    ):
        url = f"http://reports.analyst.example:{reports.port}/sales.csv"
        appliance.apply(
            {"hosts": {"reports.analyst.example": "127.0.0.1"}, "profiles": {"analyst": {"allow": [f"GET {url}"]}}}
        )
        env = sdk.variables(appliance.agent("analyst", defaults={"profile": "analyst"}))
        env |= {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{model.port}/v1",
            "OPENAI_API_KEY": "none",
            "PATH": os.environ["PATH"],
        }
        subprocess.run([sys.executable, EXAMPLE, url, "Show revenue", tmp_path / "chart.png"], env=env, check=True)

    assert (tmp_path / "chart.png").read_bytes().startswith(PNG) and b"south,5" in model.requests[0].body


@pytest.mark.vm
@pytest.mark.extended
@pytest.mark.timeout(1500)
def test_clones_have_a_started_kernel_and_random_numbers_of_their_own(appliance, agent):
    from tests.bench.interpreter import await_template

    await_template(appliance, agent)
    code = (
        "import sys; old = 'pandas' in sys.modules; import random, numpy; [old, random.random(), numpy.random.rand()]"
    )
    with Sandbox.create() as one, Sandbox.create() as other:
        draws = [sandbox.run_code(code).results[0].json for sandbox in (one, other)]
        [fork] = one.fork()
        with fork:
            draws += [sandbox.run_code(code).results[0].json for sandbox in (one, fork)]

    assert all(started for started, *_ in draws) and len({number for _, *numbers in draws for number in numbers}) == 8
