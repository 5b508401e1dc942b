"""Lists what a program written against one release would miss in another, from the two records of `describe.py`."""

import re

from tests.compat.schemas import Comparison, resolve

SITE_FILE = ("/api/v1/site/apply/", "post")


def breaks(old, new):
    found = [*routes(old["openapi"], new["openapi"]), *commands(old["commands"], new["commands"])]
    for kind in ("settings", "events", "installer", "metrics", "python"):
        found += [f"{kind}: {name} is gone" for name in old[kind] if name not in new[kind]]
    for name, metric in old["metrics"].items():
        if new["metrics"].get(name, metric) != metric:  # A further label splits a series, and so changes queries.
            found.append(f"metrics: {name} was {metric}, and is {new['metrics'][name]}")
    for name, before in old["python"].items():
        if name in new["python"] and before is not None and not takes_every_call(before, new["python"][name]):
            found.append(f"python: {name} took ({before}), and takes ({new['python'][name]})")
    return sorted(set(found))


def routes(old, new):
    comparison = Comparison(old, new)
    paths = {_unnamed(path): route for path, route in new["paths"].items()}
    for path, route in old["paths"].items():
        for method, before in route.items():
            place = f"{method.upper()} {path}"
            if not (after := paths.get(_unnamed(path), {}).get(method)):
                yield f"{place}: is gone"
                continue
            if before["operationId"] != after["operationId"]:  # Generated clients name their functions by it.
                yield f"{place}: its operationId is {after['operationId']}"
            yield from _parameters(comparison, before, after, place)
            yield from _body(comparison, before, after, "site.yaml" if (path, method) == SITE_FILE else f"{place} body")
            yield from _replies(comparison, before, after, place)


def _unnamed(path):
    return re.sub(r"\{\w+\}", "{}", path)


def _parameters(comparison, before, after, place):
    def named(operation, document):
        listed = [resolve(one, document) for one in operation.get("parameters", ())]
        return {
            f"{one['in']} {one['name'].lower() if one['in'] == 'header' else one['name']}": one
            for one in listed
            if one["in"] != "path"
        }

    old, new = named(before, comparison.old), named(after, comparison.new)
    for name in old:
        if name in new:
            yield from comparison.request(old[name]["schema"], new[name]["schema"], f"{place} {name}")
        else:
            yield f"{place} {name}: is gone"
    for name in new:
        if new[name].get("required") and not old.get(name, {}).get("required"):
            yield f"{place} {name}: is required"


def _body(comparison, before, after, place):
    old = resolve(before.get("requestBody", {}), comparison.old)
    new = resolve(after.get("requestBody", {}), comparison.new)
    if new.get("required") and not old.get("required"):
        yield f"{place}: is required"
    yield from _contents(comparison.request, old, new, place)


def _replies(comparison, before, after, place):
    for status, old in before["responses"].items():
        if status not in after["responses"]:
            yield f"{place} {status}: is gone"
            continue
        old, new = resolve(old, comparison.old), resolve(after["responses"][status], comparison.new)
        yield from _contents(comparison.reply, old, new, f"{place} {status}")


def _contents(compare, old, new, place):
    for media_type, content in old.get("content", {}).items():
        if media_type in new.get("content", {}):
            yield from compare(content["schema"], new["content"][media_type]["schema"], place)
        else:
            yield f"{place}: {media_type} is gone"


def commands(old, new):
    for command, before in old.items():
        if command not in new:
            yield f"{command}: is gone"
            continue
        before, after = _by_spelling(before), _by_spelling(new[command])
        for name, one in before.items():
            if name not in after:
                yield f"{command} {name}: is gone"
            elif narrowed := [aspect for aspect, holds in _aspects(one, after[name]).items() if not holds]:
                yield f"{command} {name}: narrowed in {', '.join(narrowed)}"
        for name, one in after.items():
            if one["required"] and not any(before.get(flag, {}).get("required") for flag in one["flags"] or [name]):
                yield f"{command} {name}: is required"


def _by_spelling(parameters):
    positional = [one for one in parameters if not one["flags"]]
    named = {flag: one for one in parameters for flag in one["flags"]}
    return named | {f"argument {number}": one for number, one in enumerate(positional, 1)}


def _aspects(old, new):
    return {
        "takes_value": old["takes_value"] == new["takes_value"],
        "many": new["many"] or not old["many"],
        "type": new["type"] in (old["type"], "str") or (old["type"], new["type"]) == ("int", "float"),
        "choices": not new["choices"] or bool(old["choices"] and {*old["choices"]} <= {*new["choices"]}),
        "minimum": new["minimum"] is None or (old["minimum"] is not None and new["minimum"] <= old["minimum"]),
        "maximum": new["maximum"] is None or (old["maximum"] is not None and new["maximum"] >= old["maximum"]),
        "variable": old["variable"] in (None, new["variable"]),
    }


def takes_every_call(old, new):
    """Whether each call that fits the arguments `old` fits `new`, and gives each value to the same name."""
    if new is None:
        return False
    (old_places, old_names, old_needed, old_rest), (places, names, needed, rest) = _parse(old), _parse(new)
    return (
        all(name is None or places[n : n + 1] == [name] for n, name in enumerate(old_places))
        and len(places) >= len(old_places)
        and old_names <= names
        and needed <= old_needed
        and old_rest <= rest
    )


def _parse(arguments):
    """Names by position, names that a keyword can give, those that are needed, and which of * and ** it has."""
    words = arguments.replace(",", " ").split()
    unnamed = words.index("/") if "/" in words else 0
    places, names, needed, rest, by_position = [], set(), set(), set(), True
    for number, word in enumerate(words):
        if word.startswith("*"):
            by_position = False
            rest.update(re.findall(r"^(\*+)\w", word))
        elif word != "/":
            name = word.removesuffix("=") if number >= unnamed else None
            places += [name] * by_position
            names.update([name] if name else [])
            needed.update([] if word.endswith("=") else [name or number])
    return places, names, needed, rest
