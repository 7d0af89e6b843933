"""`dtx check` as a test report in JUnit XML."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from dtx.checking.findings import Finding
from dtx.checking.formats.text import finding_lines, verdict_lines
from dtx.checking.refusal import Refusal
from dtx.checking.verdict import Verdict
from dtx.text import printable
from dtx.typesetting import plain_text


def xml_report(result: Verdict | Refusal) -> str:
    """One test case for each limit and one for the baseline, or else one for each fault."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="dtx check")
    if isinstance(result, Refusal):
        _add_faults(suite, result)
    else:
        _add_verdict(suite, result)
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        for element in (root, suite):
            element.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii")


def _add_case(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname="dtx.check", name=name)


def _add_faults(suite: Element, result: Refusal) -> None:
    """In JUnit, a test that could not run has an error, and one that ran has a failure."""
    for number, fault in enumerate(result.findings, 1):
        case = _add_case(suite, f"fault {number}")
        if fault.file:
            case.set("file", printable(fault.file))
        if fault.line:
            case.set("line", str(fault.line))
        message = printable(fault.message)
        SubElement(case, "error", message=message).text = message


def _add_verdict(suite: Element, result: Verdict) -> None:
    for name, errors in _errors_by_case(result).items():
        case = _add_case(suite, name)
        if errors:
            lines = []
            for error in errors:
                lines += finding_lines(error, result.spec, len(result.signatures))
            failure = SubElement(case, "failure", message=printable(errors[0].message))
            failure.text = plain_text(lines)
    SubElement(suite, "system-out").text = plain_text(verdict_lines(result))


def _errors_by_case(result: Verdict) -> dict[str, list[Finding]]:
    """There is always at least one case."""
    limit_names = [limit.name for limit in result.limits]
    errors = [finding for finding in result.findings if finding.severity == "error"]
    cases = {name: [error for error in errors if error.code == name] for name in limit_names}
    other_errors = [error for error in errors if error.code not in limit_names]
    if result.baseline:
        cases["baseline"] = other_errors
    elif not cases:
        cases["plan"] = other_errors
    return cases
