"""Rewrites the advice in the library's errors, so that it names flags and not Python arguments."""

import ast
import re
import shlex


def as_flags(advice: str) -> str:
    def source(found: re.Match[str]) -> str:
        return "with " + found[1].replace(",", "")

    def each_ignored(found: re.Match[str]) -> str:
        return " ".join(f"--ignore {shlex.quote(name)}" for name in ast.literal_eval(found[1]))

    def each_renamed(found: re.Match[str]) -> str:
        pairs = ("=".join(pair) for pair in ast.literal_eval(found[1]).items())
        return " ".join(f"--rename {shlex.quote(pair)}" for pair in pairs) or "no --rename"

    def flag(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')} {found[2] or found[3] or ''}".rstrip()

    names = "column|chat_template|train_on|rename|ignore|invalid|damaged|format|field|dtype"
    advice = advice.replace(", or pass a column on with keep=", "")
    advice = advice.replace("tokenize first", "pass --tokenizer")
    advice = re.sub(r"""as Source\((?:'[^']*'|"[^"]*"|path), ([^)]*)\)""", source, advice)
    advice = advice.replace("join_prompt=True", "--join-prompt")
    advice = re.sub(r"rename=(\{.*?\})", each_renamed, advice)
    advice = re.sub(r"ignore=(\[.*?'\])", each_ignored, advice)
    return re.sub(
        rf"""\b({names}|end_token|start_token)=(?:["']([^"']*)["']|(\d+))?""", flag, advice
    )
