"""Short ways to ask what the checks found."""

import linecache

import kernellang as kl


def codes(kernel, *args, **keywords):
    return [finding.code for finding in kl.check(kernel, *args, **keywords)]


def only(findings, code):
    assert [finding.code for finding in findings] == [code], "\n".join(map(str, findings))
    return findings[0]


def lines_of(finding):
    """The source text of the finding's line, then of each note's."""
    return [linecache.getline(each.file, each.line).strip() for each in (finding, *finding.notes)]
