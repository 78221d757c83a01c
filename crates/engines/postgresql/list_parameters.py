"""Writes parameters.tsv, next to this file, by asking each server about its parameters.

    python3 list_parameters.py postgresql-14=PROGRAM postgresql-15=PROGRAM ... postgresql-18=PROGRAM

PROGRAM is the path of a postgres, with its initdb beside it. One release stands for all those of its definition,
though an older one may not know every name.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LEFT_OUT = [
    r"listen_addresses|port|unix_socket_.*",  # The driver chooses where the server listens.
    r"data_directory|(config|hba|ident|external_pid)_file",  # The driver lays out the files.
    r"fsync|full_page_writes|wal_log_hints",  # Recovery from a crash and pg_rewind rely on these.
    r"hot_standby|synchronous_(commit|standby_names)",  # The driver decides who acknowledges a write.
    r"primary_(conninfo|slot_name)|promote_trigger_file|wal_receiver_create_temp_slot",  # The driver runs replication.
    r"wal_(receiver|sender)_timeout|wal_receiver_status_interval|wal_retrieve_retry_interval",  # These time a failover.
    r"restart_after_crash",  # The agent decides when the server starts.
    r"recovery_(target.*|min_apply_delay|end_command)|restore_command|archive_.*",  # The driver runs recovery.
    r"ssl|ssl_(cert|key|ca)_file|ssl_passphrase.*",  # TLS is set up for the whole Component.
    r"logging_collector|log_destination",  # The server logs to the pod's log.
    r"transaction_(isolation|read_only|deferrable)",  # These belong to one transaction, not to the file.
]
# An extension declares its settings only once it is loaded. The file's syntax allows one dot in a name.
EXTENSION = r"^[A-Za-z_][A-Za-z0-9_]*\.[A-Za-z_][A-Za-z0-9_]*$"
RULES = {
    "wal_level": '=~#"^(?i)(replica|logical)$"#',  # Standbys need at least replica.
    "log_file_mode": '=~#"^0[0-7]{1,3}$"# | int & >=0 & <=511',  # It is usually written in octal.
}
LOWEST = {"max_wal_senders": "5"}  # Standbys and base backups each take one.
# Enums may take these without listing them.
ALIASES = ["on", "off", "true", "false", "yes", "no", "1", "0", "debug", "info", "fatal", "panic"]
# The build that is queried may lack choices that an image's build has.
OPTIONAL = {
    "default_toast_compression": ["lz4"],
    "file_copy_method": ["clone"],
    "io_method": ["io_uring"],
    "wal_compression": ["lz4", "zstd"],
}
# The server refuses to run as root.
USER = "nobody" if os.geteuid() == 0 else None


def run(folder: str, *command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True, cwd=folder, user=USER)


def settings(program: str) -> list[dict[str, Any]]:
    """The rows of pg_settings that a user may set, each enum with its aliases."""
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        run(folder, str(Path(program).with_name("initdb")), "--no-sync", "--no-locale", "--auth=trust", "data")
        single = [program, "--single", "-F", "-D", "data", "postgres"]
        query = "SELECT jsonb_agg(s) FROM pg_settings s WHERE context <> 'internal'\n"
        listed = json.loads(re.findall(r'jsonb_agg = "(.*)"\t', run(folder, *single, text=query).stdout)[0])
        rows = [row for row in listed if not re.fullmatch("|".join(LEFT_OUT), row["name"])]
        enums = [row for row in rows if row["vartype"] == "enum"]
        # ALTER SYSTEM checks a value without applying it.
        probes = "".join(f"ALTER SYSTEM SET {row['name']} = '{alias}'\n" for row in enums for alias in ALIASES)
        refused = run(folder, *single, text=probes).stderr
        for row in enums:
            taken = [alias for alias in ALIASES if f"SET {row['name']} = '{alias}'" not in refused]
            row["enumvals"] = list(dict.fromkeys(row["enumvals"] + OPTIONAL.get(row["name"], []) + taken))
        return rows


def number(row: dict[str, Any]) -> str:
    low, high, unit = LOWEST.get(row["name"], row["min_val"]), row["max_val"], row["unit"]
    real = row["vartype"] == "real"
    rule = f"{'number' if real else 'int'} & >={low}" + (f" & <={high}" if float(high) < 1e308 else "")
    if not unit:
        return rule
    base = unit.upper() if unit.endswith("B") else unit
    base = base if base[0].isdigit() else f"1{base}"
    if unit.endswith("B"):
        return f"{rule} @storeResource({base})"
    # The schema has no unit below a millisecond, which only a fractional setting has a use for.
    return rule + (' | =~#"^[0-9]+ *us$"#' if real else "") + f" @timeDurationResource({base})"


def constraint(row: dict[str, Any]) -> str:
    if row["name"] in RULES:
        return RULES[row["name"]]
    if row["vartype"] == "enum":
        return '=~#"^(?i)({})$"#'.format("|".join(choice.replace(".", r"\.") for choice in row["enumvals"]))
    return number(row) if row["vartype"] in ("integer", "real") else str(row["vartype"])


def parameters(program: str) -> Iterator[tuple[str, str, str]]:
    """Each name with its mode and its rule."""
    yield EXTENSION, "static", "string"
    for row in settings(program):
        # The sample file spells DateStyle and its like in lower case.
        for name in {row["name"], row["name"].lower()}:
            yield name, "static" if row["context"] == "postmaster" else "dynamic", constraint(row)


def main() -> None:
    rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    sources = []
    for engine, path in (argument.split("=", 1) for argument in sys.argv[1:] or sys.exit(__doc__)):
        program = os.path.abspath(path)
        banner = subprocess.check_output([program, "--version"], text=True)
        sources.append(f"postgres {banner.split()[2]} ({engine})")
        for row in parameters(program):
            rows[row].append(engine)
    lines = sorted(f"{name}\t{','.join(engines)}\t{mode}\t{rule}\n" for (name, mode, rule), engines in rows.items())
    header = f"# Made by list_parameters.py from {', '.join(sources)}\n"
    Path(__file__).with_name("parameters.tsv").write_text(header + "".join(lines))


if __name__ == "__main__":
    main()
