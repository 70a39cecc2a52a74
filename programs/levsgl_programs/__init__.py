"""Ready-made decision programs. Run one with `decider.run(program, ...)`, or copy its file."""

from levsgl_programs.explain_answer import explain_answer
from levsgl_programs.extract import extract
from levsgl_programs.guard import guard
from levsgl_programs.pick import pick
from levsgl_programs.rerank import rerank
from levsgl_programs.route import route
from levsgl_programs.scan_document import scan_document
from levsgl_programs.taxonomy import taxonomy
from levsgl_programs.tool import Tool, tool
from levsgl_programs.verify import verify

__all__ = [
    "Tool",
    "explain_answer",
    "extract",
    "guard",
    "pick",
    "rerank",
    "route",
    "scan_document",
    "taxonomy",
    "tool",
    "verify",
]
