"""Warns of rules that are valid, but do not match what their author is likely to mean."""

import re

from appliance.errors import Invalid
from appliance.policy import git, paths
from appliance.policy.hosts import quoted
from appliance.policy.requests import request_from_url
from appliance.policy.rules import METHODS, Purpose, parse_rule

_TEMPLATE = re.compile(r"\{.+\}|\$\{.+\}|<.+>|:[a-z_]+")


def rule_warnings(text: str, purpose: Purpose = "allow") -> list[str]:
    """Returns a sentence for each doubt about a rule of the list `purpose`. An invalid rule gets none."""
    try:
        rule = parse_rule(text, purpose)
    except Invalid:
        return []
    doubts, folded = [], paths.fold(rule.path)
    repository = git.repository(rule.path)
    if _goes_inside(rule.path):
        advice = f'git names no branch, tag or file in a URL, so end the rule at "/{"/".join(repository)}"'
        if rule.methods and rule.methods <= git.SERVICES.keys():
            doubts.append(f"can never match: {advice}, and protect single branches on the git server")
        elif not rule.methods.isdisjoint(git.SERVICES) or folded[len(repository) :][:1] == ("refs",):
            doubts.append(f"can never match a fetch or a push: {advice}")
    if template := next(filter(_TEMPLATE.fullmatch, folded), None):
        doubts.append(f"matches only a path with the very text {quoted(template)}: rules have no variables")
    for method in sorted(rule.methods.difference(METHODS)):
        doubts.append(f"names {method}, which is not a well-known method: it matches only requests spelled that way")
    return [f"the rule {quoted(rule.text)} {doubt}" for doubt in doubts]


def url_notes(url: str, method: str) -> list[str]:
    """Says so if the request that `request_from_url` makes leaves out a part of `url`. Raises Invalid as it does."""
    if method.strip().upper() not in git.SERVICES:
        return []
    given = paths.segments(request_from_url(url).path)
    if not _goes_inside(given):
        return []
    repository = "/".join(git.repository(given))
    return [f'git names no branch, tag or file in a URL, so this is the verdict for all of "/{repository}"']


def _goes_inside(path: paths.Segments) -> bool:
    """Whether the path names something inside a repository that git never asks for."""
    repository = git.repository(path)
    return repository != path and not git.is_endpoint(path[len(repository) :])
