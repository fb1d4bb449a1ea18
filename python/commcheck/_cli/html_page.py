"""What the pages of `--html` share. They have no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       margin: 0 auto; padding: 1.5rem; overflow-wrap: anywhere }
header { border-left: 6px solid #b7791f; background: #fdf6e7; padding: .8rem 1.2rem }
header.healthy { border-color: #1a7f37; background: #eaf7ee }
header.failed { border-color: #d0021b; background: #fdeeee }
h1 { margin: 0; font-size: 1.3rem } .note { color: #57606a } summary { cursor: pointer }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
"""


def html_page(
    body: Iterable[str], *, command: str, verdict: str, tone: str, details: str, style: str
) -> str:
    """`body` and `details` are HTML. The header is green or red if `tone` is healthy or failed."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(verdict)} - {command}</title><style>{_STYLE}{style}</style>",
        f'<header class="{tone}"><h1>{escape(verdict)}</h1>{details}</header>',
        *body,
    ]
    return "\n".join(parts) + "\n</html>\n"
