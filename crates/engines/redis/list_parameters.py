"""Writes parameters.tsv, next to this file, by asking each server about its parameters.

    python3 list_parameters.py redis-7=PROGRAM redis-8=PROGRAM valkey-8=PROGRAM valkey-9=PROGRAM

PROGRAM is the path of a redis-server or valkey-server. One release stands for all those of its definition,
though an older one may not know every name.
"""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

LEFT_OUT = [
    r"(tls-|cluster-)?port|bind.*|unixsocket.*|rdma-.*",  # The driver chooses where the server listens.
    r"dir|dbfilename|appenddirname|appendfilename",  # The driver looks for the data under the usual names.
    r"daemonize|supervised|pidfile|logfile",  # The server is the agent's child, and logs to the pod's log.
    r"requirepass|(master|primary)(user|auth)|aclfile",  # Accounts come from Secrets.
    r"(replica|slave)(of|-read-only)",  # The driver decides who takes writes.
    r".*announce.*|cluster-preferred-endpoint-type",  # Addresses follow the pod's Services.
    r"cluster-(enabled|config-file|allow-replica-migration)",  # The driver forms the cluster.
    r"tls-(replication|cluster|auth-clients.*|.*-(file|dir|pass))",  # TLS is set up for the whole Component.
]
# Changing these after creation would lose keys.
IMMUTABLE = {"appendonly", "databases", "cluster-databases"}
# No backslash between quotes, since it could escape the closing one.
ONE_WORD = r'''=~#"^([^\s"']*|"[^"\\\n]*")$"#'''
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def read(link: BinaryIO) -> Any:
    line = link.readline().decode().rstrip()
    if line[0] == "*":
        return [read(link) for _ in range(int(line[1:]))]
    return link.read(int(line[1:]) + 2)[:-2].decode() if line[0] == "$" else line


def ask(link: BinaryIO, *words: str) -> Any:
    link.write((f"*{len(words)}\r\n" + "".join(f"${len(word)}\r\n{word}\r\n" for word in words)).encode())
    link.flush()
    return read(link)


def parameters(program: str) -> Iterator[tuple[str, str, str]]:
    """Each name with its default and its mode, from a running server."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as client:
        path = f"{folder}/socket"
        command = [program, "--port", "0", "--unixsocket", path, "--dir", folder]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            while client.connect_ex(path):
                if server.poll() is not None:
                    sys.exit(f"{program} did not start")
                time.sleep(0.05)
            link: Any = client.makefile("rwb")
            words = ask(link, "CONFIG", "GET", "*")
            for name, default in zip(words[::2], words[1::2]):
                if not re.fullmatch("|".join(LEFT_OUT), name):
                    fixed = re.search("immutable|protected config", ask(link, "CONFIG", "SET", name, default))
                    yield name, default, "immutable" if name in IMMUTABLE else "static" if fixed else "dynamic"
        finally:
            server.kill()
            server.wait()


def complaint(program: str, name: str, value: object) -> str:
    """What the server has against a line of its file, if anything. A bad last line keeps it from starting."""
    text = f"port 0\n{name} {value}\nend-of-survey\n"
    errors = subprocess.run([program, "-"], input=text, text=True, capture_output=True, timeout=10).stderr
    return "" if "end-of-survey" in errors else errors.splitlines()[-1]


def integer(program: str, name: str, lowest: int) -> str:
    low, high = lowest, HIGHEST
    for value in (lowest, -1, 0, HIGHEST):
        message = complaint(program, name, value)
        if bounds := re.search(r"between (-?\d+) and (\d+)", message):
            low, high = int(bounds[1]), int(bounds[2])
            break
        if message and value < 0:
            low = 0
    return "int" + (f" & >={low}" if low > LOWEST else "") + (f" & <={high}" if high < HIGHEST else "")


def constraint(program: str, name: str, default: str) -> str:
    message = complaint(program, name, "?")
    # The parameters of a built-in module are checked only once it is loaded, so the default has to tell.
    if "'yes' or 'no'" in message or (not message and default in ("yes", "no")):
        return '"yes" | "no"'
    if "one of the following" in message:
        choices = message.split(": ")[1].split(", ")
        if complaint(program, name, f"{default} {default}"):
            return " | ".join(f'"{choice}"' for choice in choices)
        return '=~#"^({0})( ({0}))*$"#'.format("|".join(choices))
    if "integer" in message:
        return integer(program, name, LOWEST)
    if "memory value" in message:
        return f"{integer(program, name, 0)} @storeResource()"
    if "memory or percent" in message:
        return '=~#"^(100|[1-9]?[0-9])%$"# | int & >=0 @storeResource()'
    several = default if " " in default else "1 1"
    return ONE_WORD if "wrong number of arguments" in complaint(program, name, several) else "string"


def main() -> None:
    rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    sources = []
    for engine, program in (argument.split("=", 1) for argument in sys.argv[1:] or sys.exit(__doc__)):
        banner = subprocess.check_output([program, "--version"], text=True)
        sources.append(f"{Path(program).name} {banner.split('v=')[1].split()[0]} ({engine})")
        for name, default, mode in parameters(program):
            rows[name, mode, constraint(program, name, default)].append(engine)
    lines = sorted(f"{name}\t{','.join(engines)}\t{mode}\t{rule}\n" for (name, mode, rule), engines in rows.items())
    header = f"# Made by list_parameters.py from {', '.join(sources)}\n"
    Path(__file__).with_name("parameters.tsv").write_text(header + "".join(lines))


if __name__ == "__main__":
    main()
