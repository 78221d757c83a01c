"""Writes parameters.tsv, next to this file, from the cuttlefish schemas of RabbitMQ and its plugins.

    python3 list_parameters.py FOLDER...

Each FOLDER holds one installed release. The list has every name and every type that any of them takes.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

LEFT_OUT = [
    r"cluster_formation\..*|mnesia_table_loading_retry_limit|distribution\..*",  # The driver forms the cluster.
    r"default_user",  # The account comes from a Secret.
    r"management\.((tcp|ssl|listener)\.port|listener\.ssl|path_prefix)",  # The Service relies on these.
    r"(ssl_options|management\.ssl)\.(cert|key|cacert)file",  # TLS is set up for the whole Component.
    r".*[._](pass|password|passphrase|secret)|.*\.key\.\w*PrivateKey\w*",  # These would land in a ConfigMap.
]
SEGMENT = "[A-Za-z0-9_-]"
# `listeners.ssl.default` is the driver's, so the other TLS listeners go by number.
NARROWED = {"listeners.ssl.$name": r"^listeners\.ssl\.[0-9]+$"}
RANGES = {
    "byte": (0, 255),
    "connection_close_timeout": (-inf, 5000),
    "max_message_size": (1, 536870912),
    "mirroring_sync_batch_size": (1, 1000000),
    "non_negative_integer": (0, inf),
    "non_zero_positive_16_bit_integer": (1, 65535),
    "non_zero_positive_integer": (1, inf),
    "port": (1, 65534),
    "positive_16_bit_unsigned_integer": (1, 65535),
    "positive_32_bit_unsigned_integer": (1, 4294967295),
}
# By validator, or else by datatype.
PATTERNS = {
    "is_supported_information_unit": r"[0-9]+([kKmMgGpP]|[kKMGTP][Bi]|[kMGTP]iB|[kmgtp]i?b|[KMGTP]b)?",
    "less_than_1": r"0\.[0-9]*[1-9][0-9]*",
    "float": r"-?[0-9]+\.[0-9]+",  # Cuttlefish wants the point.
    "bytesize": r"[0-9]+([KMG]B|[kmg]b)?",
    "duration": r"([0-9]+(\.[0-9]+)?(ms|[fwdhms]))+",
    "ip": r"[0-9A-Fa-f.:]+:[0-9]+",
}
TOKEN = re.compile(r"""%.*|"(?:[^"\\]|\\[\s\S])*"|'[^'\n]*'|\$\\?.|[\w.@-]+|[][{}]""")

Choice = str | tuple[float, float]


def term(tokens: Iterator[str]) -> list[Any]:
    """The rest of an Erlang tuple or list, as nested lists of strings."""
    items: list[Any] = []
    while (token := next(tokens)) not in ("]", "}"):
        items.append(term(tokens) if token in ("[", "{") else token.strip("\"'"))
    return items


def mappings(schema: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = schema.read_text()
    for start in re.finditer(r"^\s*\{\s*mapping\s*,", text, re.MULTILINE):
        name, _, options = term(match[0] for match in TOKEN.finditer(text, start.end()) if match[0][0] != "%")
        yield name, {option[0]: option[1] for option in options if isinstance(option, list) and option[1:]}


def choices(datatype: Any, validators: list[str]) -> list[Choice]:
    """The alternatives of a datatype: CUE expressions, and the bounds of integers."""
    match datatype:
        case ["enum", list(words)]:
            return [f'"{word}"' for word in words]
        case ["atom", str(word)]:
            return [f'"{word}"']
        case "flag":
            return ['"on"', '"off"']
        case ["duration" | "list" as kind, _]:
            return choices(kind, validators)
        case list(alternatives):
            return [choice for alternative in alternatives for choice in choices(alternative, validators)]
        case "integer":
            lows, highs = zip((-inf, inf), *(RANGES[name] for name in validators if name in RANGES))
            return [(max(lows), min(highs))]
    return [next((f'=~#"^{PATTERNS[name]}$"#' for name in (*validators, datatype) if name in PATTERNS), "string")]


def constraint(alternatives: list[Choice]) -> str:
    if "string" in alternatives:
        return "string"
    parts = list(dict.fromkeys(choice for choice in alternatives if isinstance(choice, str)))
    if ranges := [choice for choice in alternatives if isinstance(choice, tuple)]:
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        parts.insert(0, "int" + (f" & >={low}" if low > -inf else "") + (f" & <={high}" if high < inf else ""))
    return " | ".join(parts)


def family(name: str) -> str:
    if "$" not in name:
        return name
    segments = (f"{SEGMENT}+" if segment.startswith("$") else segment for segment in name.split("."))
    return NARROWED.get(name) or "^" + r"\.".join(segments) + "$"


def main() -> None:
    found: dict[str, list[Choice]] = defaultdict(list)
    versions = []
    for folder in sys.argv[1:] or sys.exit(__doc__):
        # The broker reads no schema outside priv/schema, such as cuttlefish's own for the Erlang VM.
        for schema in sorted(Path(folder).glob("**/priv/schema/*.schema")):
            if schema.name == "rabbit.schema":
                versions.append(schema.parents[2].name.removeprefix("rabbit-"))
            for name, options in mappings(schema):
                if not re.fullmatch("|".join(LEFT_OUT), name):
                    found[family(name)] += choices(options.get("datatype", "string"), options.get("validators", []))
    lines = sorted(f"{name}\trabbitmq\tstatic\t{constraint(alternatives)}\n" for name, alternatives in found.items())
    header = f"# Made by list_parameters.py from RabbitMQ {', '.join(versions)}\n"
    Path(__file__).with_name("parameters.tsv").write_text(header + "".join(lines))


if __name__ == "__main__":
    main()
