"""Site files at the stated limits."""

import json


def shared_profile(includers=200, rules=5000):
    profiles = {f"team{n}": {"include": ["shared"], "allow": [f"https://team{n}.example"]} for n in range(includers)}
    return {"profiles": {"shared": {"allow": [f"https://h{n}.example/api" for n in range(rules)]}, **profiles}}


def many_agents(agents=1000, rules=10_000):
    return {
        "profiles": {f"p{p}": {"allow": [f"h{n}.p{p}.example" for n in range(100)]} for p in range(rules // 100)},
        "roles": {"worker": {"permissions": ["tasks.submit"], "profiles": ["p0"]}},
        "agents": {f"bot{n}": {"role": "worker"} for n in range(agents)},
    }


def as_file(document):
    return json.dumps(document).encode()
